"""Image files to pixels: decoding, reducing and caching."""
