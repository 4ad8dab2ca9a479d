"""HTML pages, each one file that works offline: a run's report, a comparison of runs, and near-duplicates."""
