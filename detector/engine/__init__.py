"""Training, and nothing else.

The engine reads settings that `exp/resolve.py` has frozen. Start reading at `train.py`.
"""
