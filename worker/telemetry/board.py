"""What the processes of one worker tell each other: numbers in shared memory, a row for each process.

These must be seen when Redis is down, so they cannot go through Redis. A row outlives its process.
"""

import mmap
import time
from collections.abc import Sequence

import numpy as np

from worker.schema.requests import STATUSES, Failure
from worker.schema.store_settings import Reading

LATENCY_BOUNDS = (0.00005, 0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0)
DOORS = ("http", "topic")
# Why what operators say may not be safe in the experiments topic.
RISKS = {
    "unreachable": "the experiments topic, or Redis, cannot be reached",
    "refused": "the Kafka user may not read and write the experiments topic",
    "missing": "the experiments topic does not exist",
    "not_owner": "the experiments topic is not this store's; unless this is a staging copy, run `claim`",
    "not_compacted": "the experiments topic is not compacted, so Kafka deletes its records as they age",
}
_COLUMNS = {
    name: column
    for column, name in enumerate(
        [
            "beat",
            "applied",
            "restored",
            "changes",
            "joined",
            "serving",
            "ingest_blocked",
            "responder_blocked",
            "consumer_rebuilds",
            "process_restarts",
            "requests_expired",
            "kafka_up",
            "lag:impressions",
            "lag:rewards",
            "redis_used",
            "redis_max",
            *(f"differs:{setting}" for setting in Reading.__struct_fields__),
            *(f"at_risk:{risk}" for risk in RISKS),
            *(f"refused:{code}" for code in STATUSES),
            *(
                f"latency:{door}:{part}"
                for door in DOORS
                for part in (*range(len(LATENCY_BOUNDS) + 1), "sum")
            ),
        ]
    )
}


class Board:
    """Made before the processes are forked."""

    def __init__(self, processes: int) -> None:
        memory = mmap.mmap(-1, processes * len(_COLUMNS) * 8)
        self.cells = np.frombuffer(memory, np.float64).reshape(processes, len(_COLUMNS))

    def total(self, name: str) -> float:
        return float(self.cells[:, _COLUMNS[name]].sum())


class Slot:
    """One process's row."""

    def __init__(self, board: Board, index: int) -> None:
        self.board = board
        self._row = board.cells[index]

    def __getitem__(self, name: str) -> float:
        return float(self._row[_COLUMNS[name]])

    def __setitem__(self, name: str, value: float) -> None:
        self._row[_COLUMNS[name]] = value

    def beat(self) -> None:
        """Tells the supervisor that the process is not hung."""
        self["beat"] = time.monotonic()

    def count_failures(self, replies: Sequence[object]) -> None:
        for failure in [reply for reply in replies if type(reply) is Failure]:
            self[f"refused:{failure.error.code}"] += 1

    def observe(self, door: str, latencies: list[float]) -> None:
        """Moves the latencies into the histogram, and empties the list."""
        if latencies:
            first, size = _COLUMNS[f"latency:{door}:0"], len(LATENCY_BOUNDS) + 1
            self._row[first : first + size] += np.bincount(
                np.searchsorted(LATENCY_BOUNDS, latencies), minlength=size
            )
            self[f"latency:{door}:sum"] += sum(latencies)
            latencies.clear()
