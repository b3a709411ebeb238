import contextlib

import pytest

pytest.register_assert_rewrite("tests.faults.rig")

from tests.faults.rig import Feed  # noqa: E402
from worker.sandbox.servers import Redis  # noqa: E402


@pytest.fixture(autouse=True)
def _quiet_clients(caplog):
    """The tests' own clients complain without end of a broker that is down."""
    caplog.set_level("CRITICAL", "kafka")


@pytest.fixture
def own():
    """`own(server)` starts a server that this test may harm."""
    with contextlib.ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def redis(own):
    return own(Redis())


@pytest.fixture
def make_feed(make_site):
    """Like `make_site`, with the event topics in place."""

    def make(*args, topics=("impressions", "rewards"), **options):
        site = make_site(*args, **options)
        for topic in topics:
            site.create_topic(topic)
        return Feed(site)

    return make
