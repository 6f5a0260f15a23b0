"""Which files of the inventory make up each split. Start reading at `plan.py`."""
