"""Local servers and simulated traffic, for the demo and the tests. Needs the extra `[demo]`."""
