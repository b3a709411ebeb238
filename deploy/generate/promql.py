"""PromQL that stays right with several replicas and across restarts. One `job` is one installation."""

from dataclasses import dataclass

from worker.telemetry.catalogue import SNAPSHOT, Metric


@dataclass(frozen=True)
class Queries:
    """Each result has the label `job`, and those in `by`."""

    job: str  # a label matcher
    window: str
    where: str = ""  # further matchers, each after a comma

    def series(self, metric: Metric, suffix: str = "") -> str:
        return f"{metric.name}{suffix}{{{self.job}{self.where}}}"

    def value(self, metric: Metric, *by: str) -> str:
        """A store's metric comes from the freshest replica: one cut off from Redis exports old figures."""
        series = self.series(metric)
        if metric.scope == "store":
            series += f" and on (job, instance) topk by (job) (1, {SNAPSHOT.name}{{{self.job}}})"
        return total(series, *by)

    def rate(self, metric: Metric, *by: str, suffix: str = "") -> str:
        span = f"{self.series(metric, suffix)}[{self.window}]"
        if metric.scope == "replica":
            return total(f"rate({span})", *by)
        # A cut or a failover lowers a store's counter, and `rate` would take all that is left for growth.
        rates = f"max by ({', '.join(('job', *metric.labels))}) (rate({span}) unless resets({span}) > 0)"
        return rates if by == metric.labels else total(rates, *by)

    def age(self, moment: Metric) -> str:
        """By replica. Measured at the scrape, so that the scrape interval does not add to it."""
        return f"max by (job, instance) (timestamp({self.series(moment)}) - ({self.series(moment)} > 0))"


def total(query: str, *by: str) -> str:
    return f"sum by ({', '.join(('job', *by))}) ({query})"
