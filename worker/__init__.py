"""A multi-armed bandit service for ad pipelines."""
