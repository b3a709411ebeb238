"""The experiments topic: a copy in Kafka of what operators said, from which a store gets it back."""
