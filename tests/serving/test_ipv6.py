import httpx
import pytest

from tests.support import eventually
from worker.sandbox.process import free_port
from worker.sandbox.servers import Kafka, Redis


def test_the_ipv6_wildcard_takes_both_families(site):
    port = free_port()
    worker = site.serve("--no-auth", listen=f"[::]:{port}", roles="select", wait=False)
    for host in ("[::1]", "127.0.0.1"):
        url = f"http://{host}:{port}/readyz"
        eventually(lambda url=url: worker.http.get(url).is_success, ignoring=[httpx.ConnectError], timeout=20)


@pytest.mark.slow
def test_kafka_and_redis_may_have_ipv6_addresses(make_site):
    kafka, address = Kafka(listeners={"SIX": "PLAINTEXT"}), f"[::1]:{free_port()}"
    config = kafka.folder / "server.properties"
    config.write_text(config.read_text().replace(kafka.addresses["SIX"], address))
    with kafka, Redis(config="bind ::1") as redis:
        site = make_site(kafka=kafka.address, redis=f"redis://[::1]:{redis.port}")
        worker = site.serve(kafka=address)
        site.send("impressions", worker.select("home", arms=["blue"]))
        eventually(lambda: worker.counts("home"), {"blue": (1, 0)})
        site.run("check", kafka=address)
