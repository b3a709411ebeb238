"""Real servers and workers, harmed while traffic flows. Each test ends in exact counts."""
