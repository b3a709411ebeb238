"""`python -m worker` is `bandit-worker`."""

from worker.cli.main import main

main()
