import threading
from concurrent.futures import ThreadPoolExecutor

from kafka import KafkaProducer

from tests.support import eventually
from tests.support.direct import Direct
from worker.ingest import loop
from worker.ingest.offsets import Offsets
from worker.schema.batch import Partition
from worker.telemetry.board import Board, Slot


def test_a_fetch_that_outlasts_its_step_is_finished_in_the_next_ones(make_site, monkeypatch):
    site, event = make_site(shards=2), b'{"experiment": "home", "arm": "a"}'
    site.create_topic("impressions")
    producer = KafkaProducer(bootstrap_servers=site.settings.kafka, compression_type="zstd")
    for number in range(40):  # 20 MB, in one small fetch
        producer.send(site.topic("impressions"), event + b" " * 500_000, partition=number % 4)
    producer.close()
    monkeypatch.setattr(loop, "_LONGEST_STEP", 0)
    direct, slot, stop = Direct(site.settings), Slot(Board(1), 0), threading.Event()
    slot["applied"], counts = True, set()
    beat = slot.beat

    def note_counts():
        counts.add(direct.cells("home").get(("home", "a", "", ""), (0, 0))[0])
        beat()

    slot.beat = note_counts
    with ThreadPoolExecutor() as pool:
        running = pool.submit(loop.run, site.settings, slot, stop)
        try:
            eventually(lambda: 40 in counts)
        finally:
            stop.set()
        running.result()
    assert max(counts) == 40
    assert len(counts) >= 5


def test_a_purge_does_not_cover_what_is_written_in_place_of_a_lost_tail(settings):
    direct, partition = Direct(settings), Partition(settings.topic("impressions"), 0, "id")
    offsets = Offsets(direct.store.catalogs[0])
    offsets.resume({partition: 10}, {partition: 0}, {})
    direct.store.purge("home")
    offsets.resume({partition: 0}, {partition: 0}, {partition: 4})
    direct.count(*[("impressions", 0, {"experiment": "home", "arm": "a"})] * 12)  # at offsets 0 to 11
    assert direct.cells("home") == {("home", "a", "", ""): (8, 0)}
