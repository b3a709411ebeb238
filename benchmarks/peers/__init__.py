"""What a team would write instead. Each is a program, set up by the same variables as the worker."""
