"""The snapshot, selection, and its two doors: HTTP and the requests topic."""
