"""What a dataset's images and boxes are like: their scale, their symmetry, their duplicates, and sheets to look at."""
