"""The kinds of panel that both dashboards are made of. Queries are given by their legend."""

from collections.abc import Sequence
from typing import TypeVar

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, table, timeseries
from grafana_foundation_sdk.cog.builder import Builder
from grafana_foundation_sdk.models import common as kinds
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

from deploy.generate.promql import Queries
from worker.telemetry.catalogue import SNAPSHOT

QUERIES = Queries('job="$job"', "$__rate_interval")
_SOURCE = kinds.DataSourceRef("prometheus", "${datasource}")
Panel = TypeVar("Panel", stat.Panel, table.Panel, timeseries.Panel)


def board(title: str, since: str) -> dashboard.Dashboard:
    others = (
        dashboard.DashboardLink("Bandit").type(model.DashboardLinkType.DASHBOARDS).tags(["bandit-worker"])
    )
    return (
        dashboard.Dashboard(f"Bandit / {title}")
        .uid(f"bandit-{title.lower()}")
        .tags(["bandit-worker"])
        .time(f"now-{since}", "now")
        .refresh("30s")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .link(others.include_vars(True).keep_time(True))
        .with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
        .with_variable(variable("job", "Installation", f"label_values({SNAPSHOT.name}, job)"))
    )


def variable(name: str, label: str, query: str) -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(name)
        .label(label)
        .datasource(_SOURCE)
        .query(query)
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.ALPHABETICAL_ASC)
    )


def _fill(panel: Panel, title: str, about: str, unit: str, queries: dict[str, str]) -> Panel:
    for number, (legend, query) in enumerate(queries.items()):
        target = prometheus.Dataquery().ref_id(chr(ord("A") + number)).expr(query).legend_format(legend)
        if isinstance(panel, table.Panel):
            target.format(PromQueryFormat.TABLE)
        panel.with_target(target.range() if isinstance(panel, timeseries.Panel) else target.instant())
    return panel.title(title).description(about).unit(unit).datasource(_SOURCE)


def _set(**properties: object) -> list[model.DynamicConfigValue]:
    return [model.DynamicConfigValue(name.replace("_", "."), value) for name, value in properties.items()]


def figure(title: str, about: str, unit: str, queries: dict[str, str], *steps: str | float) -> stat.Panel:
    """`steps` are a colour, then any pairs of a threshold and the colour from there on."""
    colours, limits = steps[::2] or ("text",), (None, *map(float, steps[1::2]))
    thresholds = [model.Threshold(limit, str(colour)) for limit, colour in zip(limits, colours, strict=True)]
    return (
        _fill(stat.Panel(), title, about, unit, queries)
        .span(4)
        .height(4)
        .graph_mode(kinds.BigValueGraphMode.NONE)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .thresholds(dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(thresholds))
    )


def graph(title: str, about: str, unit: str, queries: dict[str, str]) -> timeseries.Panel:
    legend = common.VizLegendOptions().show_legend(True).display_mode(kinds.LegendDisplayMode.LIST)
    tooltip = common.VizTooltipOptions().mode(kinds.TooltipDisplayMode.MULTI).sort(kinds.SortOrder.DESCENDING)
    return (
        _fill(timeseries.Panel(), title, about, unit, queries)
        .span(8)
        .height(8)
        .show_points(kinds.VisibilityMode.NEVER)
        .legend(legend.placement(kinds.LegendPlacement.BOTTOM))
        .tooltip(tooltip)
    )


def band(title: str, about: str, unit: str, queries: dict[str, str]) -> timeseries.Panel:
    """A line in a shaded interval, whose ends are the queries `lower` and `upper`. A `bound` is dashed."""
    panel = (
        graph(title, about, unit, queries)
        .line_width(2)
        .color_scheme(dashboard.FieldColor().mode(model.FieldColorModeId.FIXED).fixed_color("blue"))
        .override_by_name("lower", _set(custom_lineWidth=0))
        .override_by_name(
            "upper", _set(custom_lineWidth=0, custom_fillBelowTo="lower", custom_fillOpacity=20)
        )
    )
    if "bound" in queries:
        panel.override_by_name("bound", _set(custom_lineStyle={"fill": "dash", "dash": [10, 10]}))
    return panel


def listing(title: str, about: str, columns: dict[str, tuple[str, str]]) -> table.Panel:
    """Each column is a unit and a query. Rows are matched by their labels, and sorted by the first column."""
    panel = _fill(table.Panel(), title, about, "short", {name: query for name, (_, query) in columns.items()})
    names = {f"Value #{chr(ord('A') + number)}": name for number, name in enumerate(columns)}
    layout = {"excludeByName": {"Time": True, "job": True}, "renameByName": names}
    for name, (unit, _) in columns.items():
        panel.override_by_name(name, _set(unit=unit))
    return (
        panel.span(24)
        .height(8)
        .with_transformation(model.DataTransformerConfig("merge", options={}))
        .with_transformation(model.DataTransformerConfig("organize", options=layout))
        .sort_by([common.TableSortByFieldState().display_name(next(iter(columns))).desc(True)])
    )


def finish(board: dashboard.Dashboard, panels: Sequence[Builder[model.Panel]]) -> model.Dashboard:
    """Panels fill each row of 24 columns in turn. Their ids are what links to one panel go by."""
    for number, panel in enumerate(panels, 1):
        panel.build().id_val = number
        board.with_panel(panel)
    return board.build()
