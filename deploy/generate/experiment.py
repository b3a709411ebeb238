"""The dashboard of one experiment: which arm wins, how sure that is, and what exploring has cost."""

from dataclasses import replace

from grafana_foundation_sdk.builders.common import StackingConfig
from grafana_foundation_sdk.models.common import BigValueTextMode, StackingMode
from grafana_foundation_sdk.models.dashboard import Dashboard, VariableOption

from deploy.generate.panels import QUERIES, band, board, figure, finish, graph, listing, variable
from deploy.generate.service import freshness
from worker.telemetry import catalogue as metrics
from worker.telemetry.catalogue import ARMS, HAS_WINNER, LIFT, REGRET, Metric

# Grafana's own escaping spoils names with quotes. A raw value between PromQL's backticks needs none.
_q = replace(QUERIES, where=", experiment=`${experiment:raw}`")
_MOST = 12  # arms in a graph; the table has them all


def _top(at: str = "") -> str:
    return f"topk({_MOST}, max by (arm) ({_q.series(ARMS['impressions'])}{at}))"


def _lines(query: str) -> dict[str, str]:
    """The arms are picked at the end of the range, so that no line comes and goes."""
    return {"{{arm}}": f"({query}) and on (arm) {_top(' @ end()')}"}


def _by_arm(field: str) -> str:
    return _q.value(ARMS[field], "arm")


def _interval(ends: dict[str, Metric]) -> dict[str, str]:
    return {name: _q.value(metric) for name, metric in ends.items()}


def dashboard() -> Dashboard:
    shown, chosen = ARMS["impressions"], ARMS["selections"]
    one_arm = replace(_q, where=_q.where + ", arm=`${arm:raw}`")
    undecided = f'label_replace({_q.value(HAS_WINNER)} == 0, "arm", "No winner yet", "", "")'
    most = f"The {_MOST} most shown arms."
    panels = [
        figure(
            "Verdict",
            "An arm is named only once it has beaten every other. This is safe to watch all the time.",
            "none",
            {"{{arm}}": f"{_q.value(metrics.WINNER, 'arm')} or {undecided}"},
            *("text", 1, "green"),
        ).text_mode(BigValueTextMode.NAME),
        figure(
            "Most likely best",
            "The leading arm's chance of being best. It can pass 95% by luck: wait for the verdict.",
            "percentunit",
            {"{{arm}}": f"topk(1, {_by_arm('chance_best')})"},
        ).text_mode(BigValueTextMode.VALUE_AND_NAME),
        figure(
            "Lift",
            metrics.RELATIVE_LIFT.help,
            "percentunit",
            {"lift": _q.value(metrics.RELATIVE_LIFT)},
        ).no_value("Needs a holdout with rewards"),
        figure("Regret", REGRET["estimate"].help, "short", {"regret": _q.value(REGRET["estimate"])}),
        figure("Impressions", "All that count, over all arms.", "short", {"impressions": _q.value(shown)}),
        freshness(),
        graph(
            "Traffic share",
            f"Each arm's part of the impressions at that moment. {most}",
            "percentunit",
            _lines(f"{_q.rate(shown, 'arm')} / on (job) group_left () {_q.rate(shown)}"),
        )
        .stacking(StackingConfig().mode(StackingMode.NORMAL))
        .fill_opacity(70)
        .min(0)
        .max(1),
        graph("Mean reward", f"{ARMS['mean'].help} {most}", "short", _lines(_by_arm("mean"))),
        graph(
            "Chance of being best",
            f"{ARMS['chance_best'].help} {most}",
            "percentunit",
            _lines(_by_arm("chance_best")),
        )
        .min(0)
        .max(1),
        band(
            "Regret so far",
            "With its 95% interval. It flattens as the bandit learns.",
            "short",
            _interval(REGRET),
        ),
        band(
            "Lift over the holdout",
            f"{LIFT['estimate'].help} The bandit is ahead once the whole 95% interval is above 0.",
            "short",
            _interval(LIFT),
        )
        .axis_soft_min(0)
        .no_value("Needs a holdout"),
        graph(
            "Selections and impressions",
            "The gap is ads that were chosen and not shown, or not reported.",
            "cps",
            {"selections": _q.rate(chosen), "impressions": _q.rate(shown)},
        ).min(0),
        listing(
            "Arms",
            "Totals since the experiment began, with the mean's 95% interval and the policy's upper bound.",
            {
                "Impressions": ("locale", _by_arm("impressions")),
                "Selections": ("locale", _by_arm("selections")),
                "Reward": ("locale", _by_arm("reward_sum")),
                **{field.title(): ("short", _by_arm(field)) for field in ("mean", "lower", "upper", "bound")},
                "Chance of being best": ("percentunit", _by_arm("chance_best")),
            },
        ),
        band(
            "$arm",
            "The arm's mean reward in its 95% interval, and the policy's upper bound.",
            "short",
            {field: one_arm.value(ARMS[field]) for field in ("mean", "lower", "upper", "bound")},
        )
        .span(24)
        .repeat("arm")
        .repeat_direction("h")
        .max_per_row(4),
    ]
    experiments = f"label_values({QUERIES.series(HAS_WINNER)}, experiment)"
    arms = variable("arm", "Arms in detail", f"query_result({_top()})").regex('/arm="(.*)"/')
    return finish(
        board("Experiment", "6h")
        .with_variable(variable("experiment", "Experiment", experiments))
        .with_variable(arms.multi(True).include_all(True).current(VariableOption(True, "All", "$__all"))),
        panels,
    )
