from collections import Counter

import click
import msgspec

from worker.cli.options import with_settings
from worker.cli.output import print_table
from worker.ingest.dead_letters import Letter
from worker.ingest.retry import outstanding, retry
from worker.schema.batch import REASONS, split_place
from worker.settings import Settings
from worker.store.store import Store
from worker.telemetry import logs


def _as_json(letter: Letter) -> bytes:
    offset, index = split_place(letter.place)
    place = {
        "topic": letter.partition.topic,
        "partition": letter.partition.number,
        "offset": offset,
        "index": index,
    }
    event = letter.value.decode(errors="backslashreplace")
    return msgspec.json.encode({"reason": letter.reason, "message": letter.message, **place, "event": event})


@click.command("dead-letters")
@click.option("--reason", type=click.Choice(REASONS), help="Only those refused for this reason.")
@click.option("--json", "as_json", is_flag=True, help="Print every one, a JSON object a line.")
@click.option("--retry", "retrying", is_flag=True, help="Count those that would now be accepted, once each.")
@with_settings("store", "kafka", "events")
def command(settings: Settings, reason: str | None, as_json: bool, retrying: bool) -> None:
    """List the refused events that are still uncounted, by reason; or retry them."""
    logs.configure()
    store = Store(settings, create=False)
    if retrying:
        counted, still = retry(store, reason)
        click.echo(f"Accepted: {counted:,}. Still refused: {still.total():,}.")
        for why, events in still.most_common():
            click.echo(f"  {why}: {events:,}")
        return
    counts, examples = Counter[str](), dict[str, Letter]()
    for letter in (letter for page in outstanding(store, reason) for letter in page):
        counts[letter.reason] += 1
        examples[letter.reason] = letter
        if as_json:
            click.echo(_as_json(letter))
    if counts and not as_json:
        rows = (
            (why, f"{events:,}", examples[why].message, examples[why].value[:100].decode(errors="replace"))
            for why, events in counts.most_common()
        )
        print_table(("reason", "events", "for example", "event"), rows, numbers=[1])
    elif not as_json:
        click.echo("No refused event is waiting.")
