import json
import time
from contextlib import closing

import pytest
from kafka import KafkaProducer, OffsetAndMetadata, TopicPartition

from tests.support import MemoryCap, eventually
from worker.bandit.policies import POLICIES


def decisions(site, count):
    found = eventually(lambda: (records := site.read("decisions")) and len(records) >= count and records)
    return sorted(found, key=lambda record: (record.key, record.offset))


def test_requests_are_answered_with_their_key_and_headers(site, worker):
    for policy in POLICIES:
        worker.declare(policy, "abc", policy=policy)
    eventually(lambda: worker.metrics().total("bandit_kafka_up"), 1)
    site.send("requests", {"experiment": "ucb1"}, key=b"0", at=time.time() - 120)
    site.send("requests", {"experiment": "auto", "segment": "de"}, key=b"1", headers=[("trace", b"\xff1")])
    site.send(
        "requests", [*({"experiment": policy} for policy in POLICIES), {"experiment": "none"}], key=b"2"
    )
    site.send("requests", {"experiment": "thompson", "k": 3}, key=b"3")
    site.send("requests", b"rubbish", key=b"4")
    records = decisions(site, 4)
    one, many, ranking, bad = (json.loads(record.value) for record in records)
    assert (records[0].key, records[0].headers, one["segment"]) == (b"1", [("trace", b"\xff1")], "de")
    assert [each.get("experiment") for each in many] == [*POLICIES, None]
    assert len({each["decision_id"] for each in many[:-1] + ranking}) == len(POLICIES) + 3
    assert sorted(each["arm"] for each in ranking) == ["a", "b", "c"]
    assert (many[-1]["error"]["code"], bad["error"]["code"]) == ("not_found", "bad_request")
    eventually(lambda: worker.metrics().total("bandit_requests_expired_total"), 1)
    eventually(lambda: worker.metrics().total("bandit_selections_total"), len(POLICIES) + 4)


def test_a_change_is_in_force_on_the_topic_once_its_call_returns(site, worker):
    for turn in range(8):
        worker.declare("home", [f"arm-{turn}"])
        site.send("requests", {"experiment": "home"}, key=b"%d" % turn)
        assert json.loads(decisions(site, turn + 1)[-1].value)["arm"] == f"arm-{turn}"


def test_a_header_whose_name_is_not_utf8_does_not_stop_its_partition(site, worker):
    class Latin(str):
        def encode(self, *_):
            return b"caf\xe9"

    request = {"experiment": "home", "arms": ["a"]}
    site.send("requests", request, key=b"1", partition=0, headers=[(Latin("cafe"), b"\xe9")])
    site.send("requests", request, key=b"2", partition=0)
    assert [record.headers for record in decisions(site, 2)] == [[("caf\ufffd", b"\xe9")], []]


def test_a_request_delivered_twice_gets_the_same_decision_id(site):
    worker = site.serve(roles="select")
    (sent,) = site.send("requests", {"experiment": "home", "arms": ["a"]}, key=b"k")
    decisions(site, 1)
    worker.stop()
    rewound = {TopicPartition(sent.topic, sent.partition): OffsetAndMetadata(0, "", -1)}
    site.admin.alter_group_offsets(site.settings.namespace, rewound)
    site.serve(roles="select")
    first, second = decisions(site, 2)
    assert first.value == second.value


def test_a_request_is_answered_whatever_the_unit_of_its_timestamp(site, worker):
    request, now = {"experiment": "home", "arms": ["a"]}, time.time()
    stamps = {b"-1": -1, b"0": 0, b"old": int(now - 120), b"seconds": int(now), b"usual": int(now * 1000)}
    for key, stamp in stamps.items():
        site.send("requests", request, key=key, partition=0, at=stamp / 1000)
    eventually(lambda: b"usual" in [record.key for record in site.read("decisions")])
    answered = [b"-1", b"0", b"seconds", b"usual"]
    eventually(lambda: sorted(record.key for record in site.read("decisions")), answered, timeout=10)


def send_compressed(site, records):
    """All in one zstd batch. Each record is a value, a key and headers."""
    site.create_topic("requests", partitions=1)
    sizes = {"batch_size": 1 << 30, "max_request_size": 1 << 30, "linger_ms": 60_000}
    address = site.options["kafka"]
    with closing(KafkaProducer(bootstrap_servers=address, compression_type="zstd", **sizes)) as producer:
        sent = [producer.send(site.topic("requests"), *record) for record in records]
        producer.flush()
        assert all(future.succeeded() for future in sent)


@pytest.mark.parametrize(
    ("arms", "requests"),
    [
        (1000, [{"experiment": "home", "k": 1000}] * 10),
        pytest.param(3, [{"experiment": "home"}] * 10_000, marks=pytest.mark.slow),
    ],
    ids=["rankings", "selections"],
)
def test_a_backlog_of_full_records_is_answered_in_bounded_memory(site, arms, requests):
    site.serve(roles="ingest").declare("home", map(str, range(arms)))
    send_compressed(site, [(json.dumps(requests).encode(),)] * 300)
    worker = site.serve(roles="select")
    with MemoryCap(worker) as cap:
        eventually(lambda: worker.metrics().total("bandit_selections_total"), 3_000_000, timeout=90)
    assert cap.peak < 400e6
    assert worker.metrics().total("bandit_requests_expired_total") == 0


def test_a_compressed_bomb_is_refused_and_the_next_request_answered(site):
    request = b'{"experiment": "home", "arms": ["a"]}'
    bombs = [(b" " * (15 << 20), b"bomb")] * 40
    loud = request, b"loud", [("trace", b"x" * 500_000)]  # its headers alone are too large for an answer
    site.create_topic("decisions", configs={"max.message.bytes": "100000"})
    send_compressed(site, [*bombs, (b" " * (40 << 20), b"bomb"), loud, (request, b"next")])
    worker = site.serve(roles="select")
    with MemoryCap(worker) as cap:
        *refused, answered = (json.loads(record.value) for record in decisions(site, 43))
    assert [answer["error"]["code"] for answer in refused] == ["too_large"] * 42
    assert answered["arm"] == "a"
    assert cap.peak < 400e6
