"""What the tests and the benchmarks stand on. Nothing here needs pytest."""

from tests.support.memory import MemoryCap
from tests.support.site import Site
from tests.support.waiting import eventually
from tests.support.worker import Metrics, Worker

__all__ = ["MemoryCap", "Metrics", "Site", "Worker", "eventually"]
