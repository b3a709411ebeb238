"""What experiments cost in their thousands.

churn: 3,000 experiments are declared, counted, selected from and purged, a hundred at a time. Growth of
memory is taken from the 500th on, when buffers and caches have their size: that of all the worker's
processes, and that of Redis, which has to remember each purge. The worker then takes turns with a new one,
for the CPU of such a cycle.

scrape: 1,000 experiments have 200 arms each. Before each of three scrapes, every experiment gets an event, so
that nothing of the last scrape still holds. The figure is the CPU of the worker and Redis in the worst one.
"""

from collections.abc import Iterator

from benchmarks.figures import Figure
from benchmarks.rig import Bench, Rig
from benchmarks.selection import prepare
from benchmarks.traffic import names
from tests.support import Worker

_GROUP = 100


def _make_and_purge(rig: Rig, group: int) -> float:
    """Milliseconds of CPU for each experiment of the group."""
    worker, experiments, before = rig.workers[0], names(f"campaign-{group}", _GROUP), rig.cpu()
    prepare(rig, worker, experiments)
    for name in experiments:
        worker.select(name)
        worker.call("DELETE", f"/v1/experiments/{name}", purge="true")
    return 1000 * (rig.cpu() - before) / _GROUP


def churn(bench: Bench) -> Iterator[Figure]:
    settled, groups = bench.size(5), bench.size(30)
    with Rig(bench) as used, Rig(bench) as new:
        worker, sizes = used.start(), []
        for group in range(groups):
            _make_and_purge(used, group)
            if group + 1 in (settled, groups):
                sizes.append((used.memory_at_rest()[-1], sum(used.resident_sizes(worker))))
        left = worker.call("GET", "/v1/experiments").json()
        assert not left, f"{len(left)} experiments have outlived their purge"
        for name, before, after in zip(("Redis", "the worker"), *sizes, strict=True):
            growth = (after - before) / ((groups - settled) * _GROUP)
            yield Figure(f"memory left in {name} by a purged experiment", growth, "bytes", most=1000)
        new.start()
        _make_and_purge(new, 0)
        cost = bench.medians(
            3,
            used=lambda turn: _make_and_purge(used, groups + turn),
            new=lambda turn: _make_and_purge(new, groups + turn),
        )
        name = f"CPU to make and purge one, after {groups * _GROUP:,}"
        yield Figure(name, cost["used"], "ms", "a new store", cost["new"], most=1.2)
        yield used.longest_call("making and purging")


def scrape(bench: Bench) -> Iterator[Figure]:
    with Rig(bench) as rig:
        experiments = names("slot", bench.size(1000))
        prepare(rig, default := rig.start(), experiments, arms=200)

        def cpu_of_scrape(worker: Worker) -> float:
            rig.send("impressions", [{"experiment": name, "arm": "ad-0"} for name in experiments])
            rig.events += len(experiments)
            rig.wait()
            before = rig.cpu()
            page = worker.call("GET", "/metrics")
            used = rig.cpu() - before
            assert "bandit_impressions_total{" in page.text, "the scrape has no arms"
            return used

        def worst(worker: Worker, label: str) -> Figure:
            name = f"a scrape of {len(experiments):,} experiments with 200 arms{label}"
            return Figure(name, max(cpu_of_scrape(worker) for _ in range(bench.size(3))), "CPU s", most=1)

        yield worst(default, "")
        yield worst(rig.start(roles="select", max_scrape_arms=100), ", --max-scrape-arms 100")
        yield rig.longest_call("200 arms in each experiment")
