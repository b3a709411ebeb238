"""The metric catalogue and logs."""
