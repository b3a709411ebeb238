"""From the event topics to the store."""
