"""What lies behind a score: matches, kinds of error, confidence thresholds, its interval, and why it is 0."""
