"""Where a run's figures and messages go: metrics.jsonl, trackers, logs and the terminal."""
