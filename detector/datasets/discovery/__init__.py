"""Finding a data set's annotation files and images, from its folder alone."""
