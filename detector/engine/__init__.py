"""Running an experiment: training it, and evaluating or loading its checkpoints.

The engine reads settings and never assigns one: `exp/resolve.py` does. Start reading at `train.py`.
"""
