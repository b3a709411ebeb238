"""Real servers for every test. A run has one Kafka; each pytest process has a Redis of its own.

A test that harms a server starts its own `Kafka()` or `Redis()` and passes it to `make_site`.
"""

import contextlib
import functools
import secrets

import pytest

from tests.support import Site
from worker.sandbox.servers import Kafka, Redis

SITES = pytest.StashKey[list]()


@functools.cache
def _start_kafka(config):
    stack = contextlib.ExitStack()
    config.add_cleanup(stack.close)
    return stack.enter_context(Kafka()).address


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    node.workerinput["kafka"] = _start_kafka(node.config)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and report.when != "teardown":
        for worker in (worker for site in item.stash.get(SITES, []) for worker in site.workers):
            with contextlib.suppress(FileNotFoundError):  # the test closed it
                report.sections.append((f"log of the worker at {worker.url}", worker.log[-10_000:]))
    return report


@pytest.fixture(scope="session")
def kafka_address(pytestconfig):
    return getattr(pytestconfig, "workerinput", {}).get("kafka") or _start_kafka(pytestconfig)


@pytest.fixture(scope="session")
def redis_url():
    with Redis() as server:
        yield server.url


@pytest.fixture
def make_site(request):
    """`make_site(kafka=address, redis=url, **settings)`; the shared servers stand in for those not given."""
    with contextlib.ExitStack() as stack:

        def make(kafka=None, redis=None, **options):
            kafka = kafka or request.getfixturevalue("kafka_address")
            site = stack.enter_context(Site(kafka, redis or request.getfixturevalue("redis_url"), **options))
            request.node.stash.setdefault(SITES, []).append(site)
            return site

        yield make


@pytest.fixture
def site(make_site):
    return make_site()


@pytest.fixture
def settings(site):
    return site.settings


@pytest.fixture
def worker(site):
    """A ready worker with the default settings."""
    return site.serve()


@pytest.fixture(scope="session")
def shared_site(kafka_address, redis_url):
    with Site(kafka_address, redis_url) as site:
        yield site


@pytest.fixture(scope="session")
def shared(shared_site):
    """A worker for tests that keep to an experiment of their own, `name`, and so need not start one."""
    return shared_site.serve()


@pytest.fixture
def name():
    return f"e{secrets.token_hex(4)}"
