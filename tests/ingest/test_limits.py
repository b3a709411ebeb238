"""Batches that are small on the broker and huge once opened, and batches that are damaged on its disk."""

import json
from contextlib import closing
from pathlib import Path

from kafka import KafkaProducer

from tests.support import MemoryCap, eventually

EVENT = b'{"experiment":"home","arm":"a"}'


def send_batch(site, topic, values, codec="zstd", headers=None):
    sizes = {"batch_size": 1 << 29, "max_request_size": 1 << 30, "linger_ms": 20_000}
    with closing(
        KafkaProducer(bootstrap_servers=site.settings.kafka, compression_type=codec, **sizes)
    ) as producer:
        sent = [producer.send(site.topic(topic), value, headers=headers, partition=0) for value in values]
        producer.flush()
        return [future.get() for future in sent]


def array(element, count):
    return b"[" + b",".join([element] * count) + b"]"


def letters(site):
    return [{name: text.decode() for name, text in letter.headers} for letter in site.read("dead-letters")]


def impressions(worker):
    return worker.counts("home")["a"][0]


def test_four_million_events_in_one_small_batch_all_count_in_bounded_memory(site):
    site.create_topic("impressions")
    send_batch(site, "impressions", [array(EVENT, 100_000)] * 40)
    worker = site.serve(roles="ingest")
    with MemoryCap(worker) as cap:
        eventually(lambda: impressions(worker), 4_000_000, timeout=180)
    assert cap.peak < 400e6
    assert letters(site) == []


def test_what_is_past_a_limit_is_a_dead_letter_and_its_neighbours_count(site):
    site.create_topic("impressions", configs={"max.message.bytes": "4000000"})
    for codec in ("gzip", "snappy", "lz4"):
        send_batch(site, "impressions", [EVENT, EVENT + b" " * (20 << 20), EVENT], codec)
    nested = b"[NaN," + array(b"[" * 100 + b"]" * 100, 75_000) + b"," + EVENT + b"]"
    quoted = b'{"experiment":"home","arm":"a","note":"],[\\\\\\" {,\\\\"}'
    values = [b" " * (300 << 20), array(b"0", 8_000_000), nested, array(quoted, 30_000)]
    send_batch(site, "impressions", values)
    send_batch(site, "impressions", [EVENT], headers=[("a", b" " * (2 << 20))])
    site.send("impressions", EVENT, partition=0)
    worker = site.serve(roles="ingest")
    with MemoryCap(worker) as cap:
        eventually(lambda: impressions(worker), 6 + 1 + 30_000 + 1)
    assert cap.peak < 400e6
    found = letters(site)
    assert [
        (int(each["offset"]), each["reason"])
        for each in sorted(found, key=lambda each: (int(each["offset"]), each["index"]))
    ] == [
        *((offset, "too_large") for offset in (1, 4, 7, 9, 10)),
        (11, "invalid_json"),
        (11, "invalid_field"),
        (13, "too_large"),
    ]
    assert max(int(each.get("truncated_from", 0)) for each in found) >= 300 << 20


def damage(site, topic):
    """Flips a bit of the last batch in the first partition, on the disk of the tests' own broker."""
    (folder,) = [each["log_dir"] for broker in site.admin.describe_log_dirs() for each in broker["log_dirs"]]
    (segment,) = Path(folder, f"{site.topic(topic)}-0").glob("*.log")
    with segment.open("r+b") as file:
        file.seek(-3, 2)
        byte = file.read(1)[0]
        file.seek(-3, 2)
        file.write(bytes([byte ^ 1]))


def test_a_damaged_batch_stops_no_consumer(site):
    request = {"experiment": "other", "arms": ["a"]}
    for topic, value in (("impressions", EVENT), ("requests", request), ("dead-letters", b"?")):
        site.create_topic(topic, partitions=1)
        site.send(topic, value)
        site.send(topic, value)
        damage(site, topic)
        site.send(topic, value)
    send_batch(site, "requests", [b" " * (300 << 20), json.dumps(request).encode()])
    worker = site.serve()
    with MemoryCap(worker):
        eventually(lambda: impressions(worker), 2, timeout=30)
        eventually(lambda: len(site.read("decisions")), 5)
    answers = [json.loads(record.value) for record in site.read("decisions")]
    assert sorted(answer.get("arm", "refused") for answer in answers) == ["a"] * 3 + ["refused"] * 2
    (letter,) = map(json.loads, site.run("dead-letters", "--json").stdout.splitlines())
    assert (letter["reason"], letter["offset"]) == ("corrupt", 1)
    assert "corrupt: the batch fails its checksum" in site.run("peek", check=False).stdout
