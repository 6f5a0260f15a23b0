"""Where a model fails: confusions, kinds of error and confidence thresholds."""
