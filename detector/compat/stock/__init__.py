"""Stand-ins for YOLOX's stock classes, under its names and signatures. Most only record their arguments.

`detector.compat.aliases` lists the names that a file can import.
"""
