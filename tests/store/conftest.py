import pytest

from tests.support import Site
from tests.support.direct import Direct


@pytest.fixture
def make_direct(redis_url):
    return lambda **options: Direct(Site("unused:1", redis_url, **options).settings)


@pytest.fixture
def direct(make_direct):
    return make_direct()
