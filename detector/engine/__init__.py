"""Running an experiment: training it, and evaluating, loading or calling its checkpoints."""
