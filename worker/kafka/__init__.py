"""kafka-python, set up for this job."""

from worker.kafka.batches import Unreadable
from worker.kafka.clients import TIMEOUT_MS, KafkaError, admin, client_config, close, consumer, producer
from worker.kafka.sessions import STALL_SECONDS, Membership, RebuildError, keep_running
from worker.kafka.topics import Topics, address_of, read_to_end

__all__ = [
    "STALL_SECONDS",
    "TIMEOUT_MS",
    "KafkaError",
    "Membership",
    "RebuildError",
    "Topics",
    "Unreadable",
    "address_of",
    "admin",
    "client_config",
    "close",
    "consumer",
    "keep_running",
    "producer",
    "read_to_end",
]
