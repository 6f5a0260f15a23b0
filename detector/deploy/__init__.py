"""Exporting a detector to files that run without this package."""
