"""Stand-ins for YOLOX's stock classes and functions, under its names and signatures.

Those for inference work as YOLOX's do. Those for training only record their arguments.
`detector.compat.aliases` lists the names that a file can import.
"""
