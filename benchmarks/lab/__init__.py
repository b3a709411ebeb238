"""The policies against known figures, and against other simulators."""
