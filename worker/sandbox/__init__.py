"""Local Kafka and Redis servers and demo traffic, shared with the tests."""
