"""The rates that have a target, each beside its peer's."""

from pathlib import Path

from matplotlib.figure import Figure as Canvas

from benchmarks.figures import Figure, number


def draw(figures: list[Figure], path: Path) -> None:
    rates = [each for each in figures if each.peer and each.least]
    if not rates:
        raise SystemExit("There is nothing to draw: run the parts ingest, streams and selection first.")
    canvas = Canvas(figsize=(9, 0.7 + 0.85 * len(rates)), layout="constrained")
    canvas.suptitle("Work per CPU second, Redis included. Each pair was measured side by side.", fontsize=11)
    for each, axes in zip(rates, canvas.subplots(len(rates), squeeze=False)[:, 0], strict=True):
        values = [each.peer_value, each.value]
        bars = axes.barh([each.peer, "bandit-worker"], values, color=["#b4b9c0", "#1f6fb2"])
        ratio = f"   {each.score:.2f}x (target {each.target})"
        axes.bar_label(bars, [number(each.peer_value), number(each.value) + ratio], padding=4, fontsize=9)
        axes.set_title(each.name.capitalize(), loc="left", fontsize=10, fontweight="bold", pad=2)
        axes.set(xlim=(0, 1.55 * max(values)), xticks=[], frame_on=False)
        axes.tick_params(length=0, labelsize=9)
    path.parent.mkdir(parents=True, exist_ok=True)
    canvas.savefig(path, dpi=130)
