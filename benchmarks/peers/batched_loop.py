"""confluent-kafka and msgspec in front of Redis, with one Lua call for up to 2,000 events.

It is given its best case: it validates nothing, keeps no segments or time buckets, and its window is the
time to live of each decision's key. Offsets are committed after the call. The join ignores repeats, so
reading again after a crash is safe.
"""

import gc
import os
from pathlib import Path

import hiredis
import msgspec
import redis
from confluent_kafka import Consumer, Message


class Event(msgspec.Struct, gc=False):
    experiment: str
    decision_id: str
    arm: str = ""
    reward: float = 0.0


namespace, store = os.environ["BANDIT_NAMESPACE"], redis.Redis.from_url(os.environ["BANDIT_REDIS"])
prefix, window = f"{namespace}:{{0}}:", os.environ["BANDIT_ATTRIBUTION_WINDOW"].removesuffix("s")
decode = msgspec.json.Decoder(Event).decode_lines
sha = store.script_load(Path(__file__).with_suffix(".lua").read_text())
connection = store.connection_pool.get_connection()


def count(events: list[Event]) -> None:
    impressions = [event for event in events if event.arm]
    rewards = [event for event in events if not event.arm]
    keys = [f"{event.experiment}:{event.decision_id}" for event in impressions + rewards]
    values = [f"{event.experiment}\n{event.arm}" for event in impressions]
    values += [event.reward for event in rewards]
    # redis-py would look at every argument in Python before it hands them to hiredis.
    command = hiredis.pack_command(
        ("EVALSHA", sha, len(keys), *keys, *values, len(impressions), prefix, window)
    )
    connection.send_packed_command([command])
    connection.read_response()


consumer = Consumer(
    {
        "bootstrap.servers": os.environ["BANDIT_KAFKA"],
        "group.id": namespace,
        "auto.offset.reset": "earliest",
        "enable.auto.commit": False,
        "fetch.queue.backoff.ms": 10,
    }
)
consumer.subscribe([f"{namespace}.impressions", f"{namespace}.rewards"])
gc.freeze()
gc.set_threshold(200_000)
print("ready", flush=True)
while True:
    if messages := consumer.consume(2000, 0.1):
        count(decode(b"\n".join(map(Message.value, messages))))
        consumer.commit()
