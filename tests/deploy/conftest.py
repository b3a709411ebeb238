import pytest

from tests.support.deploy import Image


@pytest.fixture
def image(site, tmp_path):
    return Image(site, tmp_path)
