"""What a run tells its user: metrics, progress, trackers and the summary."""
