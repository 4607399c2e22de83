"""Where a job runs: its bucket, its ranks and its device."""
