"""Measures the policies with the code that serves. Exits with 1 if a target is missed."""

import argparse
import sys
import time
from pathlib import Path

from benchmarks.lab import clicks, drift, feedback, speed, textbook

# Each takes the data folder, and yields lines with whether their target is met: None where there is none.
BENCHMARKS = {
    "textbook": textbook.table,
    "upworthy": clicks.upworthy,
    "long": clicks.long_horizons,
    "many-arms": clicks.many_arms,
    "revenue": textbook.revenue,
    "pending": feedback.pending,
    "late": feedback.late,
    "segments": drift.segments,
    "swap": drift.swap,
    "speed": speed.against_others,
    "memory": speed.memory,
    "selection": speed.selection,
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.lab", description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder that holds upworthy.csv")
    parser.add_argument("names", nargs="*", help=f"some of: {', '.join(BENCHMARKS)}")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(BENCHMARKS):
        parser.error(f"there is no benchmark {unknown.pop()!r}: choose from {', '.join(BENCHMARKS)}")
    missed = 0
    for name in arguments.names or BENCHMARKS:
        print(f"# {name}: {BENCHMARKS[name].__doc__}", flush=True)
        started = time.process_time()
        for text, met in BENCHMARKS[name](arguments.data):
            print("      " if met is None else "ok    " if met else "MISSED", text, flush=True)
            missed += met is not None and not met
        print(f"       ({time.process_time() - started:.0f} CPU s)\n")
    sys.exit(1 if missed else 0)


if __name__ == "__main__":
    main()
