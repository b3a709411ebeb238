from collections.abc import Iterator
from datetime import UTC, datetime

import click
import numpy as np

from worker import kafka
from worker.cli.options import with_settings
from worker.cli.output import print_table, printable
from worker.errors import UserError
from worker.ingest.decode import Decoder, split
from worker.ingest.records import unpack
from worker.schema.batch import BAD, IMPRESSION, OTHER_TYPE, Batch, split_place
from worker.schema.definitions import DEFAULT_RANGE
from worker.settings import Settings
from worker.telemetry import logs

_HEADER = ("place", "time", "read as", "experiment", "decision", "arm", "segment", "group", "reward", "count")


def _lines(decoder: Decoder, batch: Batch, newest: int) -> Iterator[tuple[int, tuple[object, ...], str]]:
    """Each event's time, its row of the table, and its problem."""
    for row in np.argsort(batch.events["time"], kind="stable")[-newest:].tolist():
        event = batch.events[row]
        offset, index = split_place(int(event["place"]))
        place = f"{batch.partitions[event['partition']].number}:{offset}" + (f"[{index}]" if index else "")
        at = datetime.fromtimestamp(event["time"] / 1000, UTC).strftime("%m-%d %H:%M:%S")
        if event["kind"] == BAD:
            problem = batch.problems[row]
            yield event["time"], (place, at, "refused"), f"{place}: {problem.code}: {problem.message}"
        elif event["kind"] == OTHER_TYPE:
            yield event["time"], (place, at, "another type"), ""
        else:
            experiment, *cell = batch.cells[event["cell"]]
            kind, reward = (
                ("impression", "") if event["kind"] == IMPRESSION else ("reward", f"{event['reward']:g}")
            )
            decision = decoder.decision_id(batch, row) or "(plain)"
            yield (
                event["time"],
                (place, at, kind, experiment, decision, *cell, reward, f"{event['count']:.0f}"),
                "",
            )


@click.command("peek")
@click.option(
    "--newest", default=10, type=click.IntRange(1, 10_000), help="Events to show of each topic. Default: 10."
)
@with_settings("store", "kafka", "events")
def command(settings: Settings, newest: int) -> None:
    """A dry run: show how the newest events would be read. It writes nothing, and needs no Redis."""
    logs.configure()
    decoder, refused, rewards = Decoder(settings), 0, []
    for topic in settings.event_topics:
        pieces = (
            piece
            for polled in kafka.read_to_end(settings, [topic], newest, raw=True)
            for piece in unpack(polled)
        )
        batches = (decoder.decode(split(piece)) for piece in pieces)
        lines = [line for batch in batches for line in _lines(decoder, batch, newest)]
        lines = sorted(lines, key=lambda line: line[0])[-newest:]
        click.secho(topic if lines else f"{topic} is empty or does not exist", bold=True)
        if lines:
            print_table(_HEADER, (row for _, row, _ in lines))
        rewards += [float(str(row[8])) for _, row, _ in lines if row[2] == "reward"]
        for problem in filter(None, (problem for _, _, problem in lines)):
            click.echo(printable(problem))
            refused += 1
    if outside := [reward for reward in rewards if not DEFAULT_RANGE[0] <= reward <= DEFAULT_RANGE[1]]:
        click.echo(
            f"A reward such as {outside[0]:g} counts only if its experiment's `reward_range` holds it."
        )
    if refused:
        raise UserError(f"{refused} of these events would go to the dead letters")
