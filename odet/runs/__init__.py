"""Real runs from start to end: training, testing and the run folder."""
