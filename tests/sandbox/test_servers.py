import redis

from tests.support import Site, eventually
from worker.sandbox.servers import Kafka, Redis

YEAR_2099 = 4_070_908_800


def test_redis_keeps_its_port_and_data_through_a_kill():
    with Redis("--maxmemory", "64mb") as server, redis.Redis.from_url(server.url) as client:
        client.set("key", "value")
        server.kill()
        assert not server.running
        server.start()
        assert client.get("key") == b"value"
        assert client.info()["maxmemory"] == 64 << 20


def test_a_frozen_redis_answers_only_once_thawed():
    with Redis() as server:
        connection = redis.Connection(host="127.0.0.1", port=server.port)
        connection.connect()
        server.freeze()
        connection.send_command("PING")
        assert not connection.can_read(timeout=0.2)
        server.thaw()
        assert connection.read_response() == b"PONG"


def test_kafka_keeps_records_of_any_age_through_a_kill():
    often = {"log.retention.check.interval.ms": 50, "log.initial.task.delay.ms": 0}
    with (
        Kafka(often, listeners={"OTHER": "PLAINTEXT"}) as server,
        Site(server.addresses["OTHER"], None) as site,
    ):
        site.send("rewards", b"old", at=1, partition=0)
        site.send("rewards", b"future", at=YEAR_2099, partition=1)
        server.kill()
        server.start()
        eventually(
            lambda: {r.value: r.timestamp for r in site.read("rewards")},
            {b"old": 1000, b"future": YEAR_2099 * 1000},
        )
