"""confluent-kafka in front of Redis, with one pipelined Lua call for each event.

Offsets are committed after the pipeline. The join ignores repeats, so reading again after a crash is safe.
"""

import gc
import os
from pathlib import Path

import msgspec
import redis
from confluent_kafka import Consumer


class Event(msgspec.Struct, gc=False):
    experiment: str
    decision_id: str
    arm: str = ""
    reward: float = 0.0


namespace, store = os.environ["BANDIT_NAMESPACE"], redis.Redis.from_url(os.environ["BANDIT_REDIS"])
decode, prefix = msgspec.json.Decoder(Event).decode, f"{namespace}:{{0}}:"
sha = store.script_load(f"local PREFIX = '{prefix}'\n{Path(__file__).with_suffix('.lua').read_text()}")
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
        pipeline = store.pipeline(transaction=False)
        for message in messages:
            event = decode(message.value())
            key, at = f"{prefix}{event.experiment}:{event.decision_id}", message.timestamp()[1]
            said = (event.arm,) if event.arm else ("", event.reward)
            pipeline.execute_command("EVALSHA", sha, 1, key, event.experiment, at, *said)
        pipeline.execute()
        consumer.commit()
