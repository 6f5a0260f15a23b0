"""Processes and machines: launching ranks, the process group, signals and faults. Nothing here sees an `Exp`."""
