"""kafka-python merely reading: the worker's own consumer settings and garbage collection, and no work."""

import gc
import os

from worker import kafka
from worker.settings import Settings

settings = Settings(kafka=os.environ["BANDIT_KAFKA"], namespace=os.environ["BANDIT_NAMESPACE"])
consumer = kafka.consumer(settings, group_id=settings.namespace, auto_offset_reset="earliest")
del consumer._fetcher.PartitionRecords, consumer._fetcher._append  # back to the library's own reading
consumer.subscribe(settings.event_topics)
gc.freeze()
gc.set_threshold(200_000)
print("ready", flush=True)
while True:
    if consumer.poll(timeout_ms=1000):
        consumer.commit_async()
