"""Each generated file and its text. `make generate` writes them, and a test fails when one is stale."""

import json
import sys
from pathlib import Path

import yaml
from grafana_foundation_sdk.cog.encoder import JSONEncoder

from deploy.generate import alerts, chart_schema, experiment, service
from worker.telemetry.catalogue import CATALOGUE

ROOT = Path(__file__).parents[2]
_TABLE = "<!-- `make generate` writes what follows, from worker/telemetry/catalogue.py. -->\n"


def generated() -> dict[Path, str]:
    deploy, metrics, encoder = (
        ROOT / "deploy",
        ROOT / "docs/metrics.md",
        JSONEncoder(sort_keys=True, indent=2),
    )
    rules = yaml.safe_dump(alerts.rules(), sort_keys=False, width=sys.maxsize)
    return {
        deploy / "grafana/dashboards/experiment.json": encoder.encode(experiment.dashboard()) + "\n",
        deploy / "grafana/dashboards/service.json": encoder.encode(service.dashboard()) + "\n",
        deploy
        / "prometheus/rules.yml": f"# Written by `make generate`, from deploy/generate/alerts.py.\n{rules}",
        deploy / "helm/values.schema.json": json.dumps(chart_schema.schema(), indent=2) + "\n",
        metrics: metrics.read_text().partition(_TABLE)[0] + _TABLE + _metric_tables(),
    }


def _metric_tables() -> str:
    lines = []
    for scope in ("store", "replica"):
        lines += ["", f"## {scope.title()} metrics", "", "| metric | type | labels | |", "| --- " * 4 + "|"]
        lines += [
            f"| `{metric.name}` | {metric.kind} | {', '.join(metric.labels)} | {metric.help} |"
            for metric in CATALOGUE
            if metric.scope == scope
        ]
    return "\n".join(lines) + "\n"
