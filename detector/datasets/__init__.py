"""Files on disk, read into one packed and checked index per split."""
