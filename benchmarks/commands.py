"""The commands, in CPU seconds and peak memory of the command's own process.

Start-up is `--help`, which imports all that the command does at its top; for `serve` it is also the time by
the clock until it is ready. The others run at one size and at ten times that size. An imported store must
have the counts of the traffic that the exported one read. `evaluate` is timed in `statistics`.
"""

import subprocess
import sys
import time
from collections.abc import Iterator

from benchmarks.figures import Figure
from benchmarks.memory import fill
from benchmarks.rig import Bench, Rig
from benchmarks.statistics import MEASURED
from benchmarks.traffic import Traffic
from worker.cli.main import COMMANDS
from worker.sandbox.options import CLI

_UNITS = "CPU s", "MiB"


def _usage(rig: Rig, *args: object) -> list[float]:
    command = [sys.executable, "-c", MEASURED, *CLI, *map(str, args)]
    return [float(word) for word in subprocess.check_output(command, env=rig.env()).split()[-2:]]


def start_up(bench: Bench) -> Iterator[Figure]:
    with Rig(bench) as rig:
        for name in COMMANDS:
            yield Figure(f"{name} --help", _usage(rig, name, "--help")[0], "CPU s")
        began = time.perf_counter()
        rig.start()
        yield Figure("serve, until ready", time.perf_counter() - began, "s")


def _at_size(bench: Bench, size: int) -> tuple[dict[str, list[float]], list[Figure]]:
    with Rig(bench) as source, Rig(bench) as copy:
        fill(source, Traffic(size, experiments=size // 10_000, array=100, span=3000))
        file, copy.expected = source.folder / "export", source.expected
        usage = {
            "stats": _usage(source, "stats"),
            "export": _usage(source, "export", file),
            "import": _usage(copy, "import", file),
            "simulate": _usage(source, "simulate", "--means=0.3,0.7,0.5", f"--rounds={size // 50}", "--json"),
        }
        copy.check_counts()
        return usage, [source.longest_call("ingest and export"), copy.longest_call("import")]


def growth(bench: Bench) -> Iterator[Figure]:
    """The store has an experiment for each 10,000 decisions, and `simulate` a round for each 50."""
    size = bench.size(100_000)
    (small, _), (large, calls) = _at_size(bench, size), _at_size(bench, 10 * size)
    for name in small:
        for unit, before, after in zip(_UNITS, small[name], large[name], strict=True):
            amount = f"{size // 5:,} rounds" if name == "simulate" else f"{10 * size:,} decisions"
            yield Figure(f"{name}, {amount}", after, unit, "a tenth of that", before, most=12)
    yield from calls
