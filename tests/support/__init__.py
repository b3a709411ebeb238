"""What the tests and the benchmarks stand on. Nothing here needs pytest."""

from tests.support.site import Site
from tests.support.waiting import eventually
from tests.support.worker import Metrics, Worker

__all__ = ["Metrics", "Site", "Worker", "eventually"]
