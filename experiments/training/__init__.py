"""Run directories, and the callbacks, loggers and strategy that a run adds to a Trainer."""
