"""Finding a dataset's annotation files and images, from its folder alone."""
