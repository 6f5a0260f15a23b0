"""Stand-ins for YOLOX's stock classes, under its names and signatures. Most only record their arguments.

Each module's `NAMES` are those that a file can import.
"""
