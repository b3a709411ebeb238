import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from worker.errors import UnavailableError
from worker.sandbox.programs import cached, find_program
from worker.sandbox.servers import Redis


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def test_first_starts_at_once_download_once(capsys):
    fills = []

    def fill(folder):
        fills.append(folder)
        time.sleep(0.2)  # a download takes a while
        (folder / "file").touch()

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda _: (cached("thing", "a thing", fill) / "file").exists(), range(4)))
    assert len(fills) == 1
    assert "Downloading a thing" in capsys.readouterr().err


def test_an_interrupted_download_is_discarded():
    def interrupted(folder):
        (folder / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cached("thing", "a thing", interrupted)
    folder = cached("thing", "a thing", lambda folder: (folder / "whole").touch())
    assert [file.name for file in folder.glob("[!.]*")] == ["whole"]


def test_a_server_that_cannot_start_shows_its_log_and_leaves_nothing():
    server = Redis("--no-such-option", "1")
    with pytest.raises(UnavailableError, match=r"(?s)Redis did not start.*no-such-option"), server:
        pass
    assert not server.folder.exists()


@pytest.mark.slow
def test_a_program_that_is_not_on_path_comes_from_conda_forge(monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(tmp_path))
        program = find_program("redis-server")
    assert program.is_relative_to(tmp_path)
    with Redis(program=program) as server:
        assert server.version.startswith("Redis ")
