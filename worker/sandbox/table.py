"""The demo's table: what the worker has learnt, beside the truth."""

from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from worker.sandbox.traffic import CAMPAIGNS, AdServer, Campaign

BAR = 14


def dashboard(ads: AdServer) -> RenderableType:
    tables = [_experiment(campaign, report) for campaign in CAMPAIGNS if (report := ads.report(campaign))]
    sent = ", ".join(f"{count:,} {kind}" for kind, count in ads.sent.most_common())
    return Group(*tables, Text(f"\nSent {sent}", "dim"))


def _experiment(campaign: Campaign, report: dict[str, Any]) -> RenderableType:
    stats = {arm: report["stats"][arm] for arm in campaign.rates if arm in report["stats"]}
    impressions = {arm: of["impressions"] for arm, of in stats.items()}
    table = Table(box=None, header_style="dim", padding=(0, 0, 0, 2))
    table.add_column("arm", width=13)
    table.add_column("share", width=BAR + 5, no_wrap=True)
    for title in ("impressions", "mean", "bound", "true rate"):
        table.add_column(title, justify="right", min_width=6)
    for arm, of in stats.items():
        share = impressions[arm] / max(1, sum(impressions.values()))
        bar = Text.assemble(f"{share:4.0%} ", ("█" * round(share * BAR), "cyan"))
        rates = ["-" if x is None else f"{x:.3f}" for x in (of["mean"], of["bound"], campaign.rates[arm])]
        table.add_row(arm, bar, f"{impressions[arm]:,}", *rates, style="dim" if of["paused"] else "")
    regret = "{estimate:,.0f} ({lower:,.0f} to {upper:,.0f})".format(**report["regret"])
    policy, winner = report["policy"], report["verdict"]["winner"]
    return Group(
        Text.assemble(
            "\n",
            (campaign.name, "bold"),
            f"  policy {policy if isinstance(policy, str) else policy['name']}",
            (f", winner: {winner}" if winner else "", "green"),
        ),
        table,
        Text(f"  regret in clicks: estimated {regret}, true {campaign.regret(impressions):,.0f}"),
    )
