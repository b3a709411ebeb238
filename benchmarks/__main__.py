"""Runs the benchmarks, and fails if a target is missed. Needs Linux, wrk, a JDK and a quiet machine.

Each part's method is at the top of its module. Figures gather in a JSON file, where a part that is run again
replaces its own.
"""

import argparse
import json
import subprocess
import sys
import time
from dataclasses import asdict
from pathlib import Path

from benchmarks import (
    commands,
    contention,
    history,
    ingest,
    latency,
    many_experiments,
    memory,
    selection,
    wide_ingest,
    wide_serving,
)
from benchmarks.figures import Figure, show
from benchmarks.plot import draw
from benchmarks.rig import Bench

STORE = {
    "ingest": ingest.ingest,
    "streams": ingest.streams,
    "contention": contention.contention,
    "history": history.month,
    "history-minutes": history.minutes,
    "history-half-life": history.half_life,
    "history-window": history.long_window,
    "selection-wide": selection.selection_wide,
    "selection-live": selection.selection_live,
    "freshness-wide": latency.freshness_wide,
    "memory": memory.memory,
    "expiry": memory.expiry,
    "churn": many_experiments.churn,
    "scrape": many_experiments.scrape,
}
TARGETS = STORE | {
    "quix": ingest.quix,
    "reading": ingest.reading,
    "selection": selection.selection,
    "backlog": latency.backlog,
    "freshness": latency.freshness,
    "memory-large": memory.memory_large,
}
WIDE = {
    "expiry-backlog": memory.expiry_backlog,
    "shapes": wide_ingest.shapes,
    "features": wide_serving.features,
    "large": wide_serving.large,
    "start-up": commands.start_up,
    "growth": commands.growth,
}
PROGRAMS = "statistics", "lab"  # these print their own results
GROUPS = {"store": [*STORE], "targets": [*TARGETS], "wide": [*WIDE]}
PLOT, PLOTTED = Path("docs/img/speed.png"), ("ingest", "streams", "quix", "selection")


def main() -> None:
    parts = TARGETS | WIDE
    known = [*parts, *PROGRAMS, *GROUPS]
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"{', '.join(known)}; all if none is named")
    parser.add_argument("--data", type=Path, help="a folder of public data sets, for statistics and lab")
    parser.add_argument("--quick", action="store_true", help="small sizes, one round, nothing saved")
    parser.add_argument("--json", type=Path, default=Path("build/bench.json"), help="default: %(default)s")
    parser.add_argument("--plot", action="store_true", help=f"draw {PLOT}, after the named parts only")
    args = parser.parse_intermixed_args()
    if unknown := set(args.names) - set(known):
        parser.error(f"there is no part {min(unknown)}: choose from {', '.join(known)}")
    names = [part for name in args.names for part in GROUPS.get(name, [name])]
    saved, missed = json.loads(args.json.read_text()) if args.json.exists() else {}, []
    with Bench(args.quick) as bench:
        for name in names if names or args.plot else [*parts, *PROGRAMS]:
            if name in PROGRAMS:
                data = ["--data", args.data] if args.data else []
                missed += [name] * bool(subprocess.call([sys.executable, "-m", f"benchmarks.{name}", *data]))
                continue
            began, figures = time.monotonic(), list(parts[name](bench))
            show(f"{name} ({time.monotonic() - began:.0f} s)", figures)
            missed += [name] * any(figure.missed for figure in figures)
            if not args.quick:
                saved[name] = [asdict(figure) for figure in figures]
                args.json.parent.mkdir(parents=True, exist_ok=True)
                args.json.write_text(json.dumps(saved, indent=2))
    if args.plot:
        draw([Figure(**figure) for name in PLOTTED for figure in saved.get(name, [])], PLOT)
    sys.exit(f"Targets were missed in: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
