"""Dead letters that are still uncounted, and counting them once their cause is mended.

A retry goes straight to the store. It writes nothing to the event topics, which others read too.
"""

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from worker.ingest.acceptance import Refusals
from worker.ingest.clocks import stamp
from worker.ingest.dead_letters import Letter, read_letters
from worker.ingest.decode import Decoder
from worker.ingest.writer import ShardWriter, in_commits
from worker.schema.batch import EVENT, Batch
from worker.schema.requests import Problem
from worker.schema.timestamps import record_times
from worker.settings import Settings
from worker.store.ledger import Ledger
from worker.store.session import StaleError
from worker.store.store import Store


def outstanding(store: Store, reason: str | None) -> Iterator[list[Letter]]:
    """One letter for each event that was refused and has not been counted since, in pages."""
    seen: set[tuple[str, str, int]] = set()
    for letters in read_letters(store.settings):
        wanted = {(each.partition, each.place): each for each in letters if reason in (None, each.reason)}
        ledgers, page = [], []
        for catalog in store.catalogs:
            with catalog.shard.session() as session:
                ledgers.append(Ledger(session, list(wanted)))
        for place, letter in wanted.items():
            key = (letter.partition.key, letter.partition.topic_id, letter.place)
            if key not in seen and any(ledger[place] for ledger in ledgers):
                seen.add(key)
                page.append(letter)
        yield page


def _batch(letters: list[Letter], topics: list[str]) -> Batch:
    numbers = {partition: at for at, partition in enumerate({letter.partition for letter in letters})}
    events = np.zeros(len(letters), EVENT)
    events["partition"] = [numbers[letter.partition] for letter in letters]
    events["place"] = [letter.place for letter in letters]
    events["time"] = record_times(np.array([letter.time for letter in letters]))
    problems = {
        row: Problem(letter.reason, letter.message)
        for row, letter in enumerate(letters)
        if letter.is_cut or letter.reason in ("empty", "too_large") or letter.partition.topic not in topics
    }
    return Batch(list(numbers), events, [letter.value for letter in letters], problems)


def _as_served(store: Store) -> tuple[Settings, Decoder]:
    """The topics and the mapping are those that `serve` last had, unless the command names its own."""
    settings, served = store.settings, store.in_force.reading
    if served is None:
        return settings, Decoder(settings)
    settings = replace(
        settings,
        impressions_topic=settings.impressions_topic or served.impressions_topic,
        rewards_topic=settings.rewards_topic or served.rewards_topic,
    )
    return settings, Decoder(settings, None if settings.mapping else served.parsed_mapping())


def retry(store: Store, reason: str | None) -> tuple[int, Counter[str]]:
    """How many events now count, and how many are still refused for each reason."""
    settings, decoder = _as_served(store)
    counted, still, writers = 0, Counter[str](), list(map(ShardWriter, store.catalogs))
    for letters in filter(None, outstanding(store, reason)):
        batch = decoder.decode(_batch(letters, settings.event_topics))
        stamp(batch, [int(time.time())] * len(batch.partitions), time.time())
        tried, refusals = set[int](), Refusals()
        for writer in writers:
            # Every shard gets every row, since each has noted the events that could not be read.
            for rows in in_commits(np.arange(len(letters))):
                while True:
                    try:
                        waiting, refused = writer.retry(batch, rows)
                        break
                    except StaleError:  # the lease was lost; the ledger says what is still to do
                        continue
                tried.update(waiting)
                refusals |= refused
        counted += len(tried) - len(refusals)
        still.update(problem.code for problem in refusals.values())
    return counted, still
