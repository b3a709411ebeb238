"""What runs and watches the worker. It is not part of the installed package."""
