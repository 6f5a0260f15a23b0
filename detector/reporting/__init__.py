"""What a run tells people: progress, metrics, trackers, previews and the report."""
