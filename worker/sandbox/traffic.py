"""A simulated ad server and its visitors. It knows the worker only by HTTP and the two event topics."""

import heapq
import random
import uuid
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec

from worker.sandbox.client import Client, RefusedError
from worker.settings import Topic

REPEATED = 0.1  # the share of clicks that are reported twice
ORPHANED = 0.002  # clicks on no known impression, for each impression


@dataclass(frozen=True)
class Campaign:
    """An experiment, and the truth about it that the worker has to find out."""

    name: str
    rates: dict[str, float]
    click_delay: float  # the mean, in seconds
    definition: dict[str, Any] = field(default_factory=dict)

    @property
    def path(self) -> str:
        return f"/v1/experiments/{self.name}"

    def regret(self, impressions: dict[str, int]) -> float:
        best = max(self.rates.values())
        return sum(count * (best - self.rates[arm]) for arm, count in impressions.items())


CAMPAIGNS = [
    Campaign("slots", {"left": 0.3, "middle": 0.7, "right": 0.5}, click_delay=0.1),
    Campaign(
        "banners",
        {"brand": 0.010, "discount": 0.021, "free-shipping": 0.032, "new-in": 0.015},
        click_delay=3,
        definition={"policy": "auto", "holdout": 0.1},
    ),
]


class AdServer:
    def __init__(self, client: Client, publish: Callable[[Topic, bytes], object], seed: int | None) -> None:
        self.client, self._publish = client, publish
        self.sent: Counter[str] = Counter()
        self._random = random.Random(seed)
        self._clicks: list[tuple[float, str, str, str]] = []  # a heap of (due, kind, experiment, decision id)

    def report(self, campaign: Campaign) -> dict[str, Any]:
        """What the worker says of the experiment; nothing, if it has not heard of it."""
        try:
            return dict(self.client.call("GET", campaign.path))
        except RefusedError as error:
            if error.status != 404:
                raise
            return {}

    def declare(self, campaign: Campaign) -> bool:
        """Leaves an existing definition alone. False if there is none and we may not make one."""
        try:
            if not self.report(campaign).get("declared"):
                self.client.call("PUT", campaign.path, {"arms": list(campaign.rates), **campaign.definition})
        except RefusedError as error:
            if error.status not in (401, 403):
                raise
            return False
        return True

    def show(self, campaign: Campaign, visitors: int, now: float) -> None:
        """Asks which ad each visitor gets, reports the impressions, and lets some of them click later."""
        request = {"experiment": campaign.name, "arms": list(campaign.rates)}
        for answer in self.client.call("POST", "/v1/select", [request] * visitors):
            if "error" in answer:  # every arm is paused, say
                self.sent["empty slots"] += 1
                continue
            self._send("impressions", "impressions", answer)
            if self._random.random() < campaign.rates[answer["arm"]]:
                self._click_later("clicks", campaign, answer["decision_id"], now)
                if self._random.random() < REPEATED:
                    self._click_later("repeated clicks", campaign, answer["decision_id"], now)
            if self._random.random() < ORPHANED:
                self._click_later("orphan clicks", campaign, uuid.uuid4().hex, now)

    def deliver_clicks(self, now: float) -> None:
        while self._clicks and self._clicks[0][0] <= now:
            _, kind, experiment, decision_id = heapq.heappop(self._clicks)
            self._send("rewards", kind, {"experiment": experiment, "decision_id": decision_id, "reward": 1})

    def _click_later(self, kind: str, campaign: Campaign, decision_id: str, now: float) -> None:
        due = now + self._random.expovariate(1 / campaign.click_delay)
        heapq.heappush(self._clicks, (due, kind, campaign.name, decision_id))

    def _send(self, topic: Topic, kind: str, event: dict[str, Any]) -> None:
        # `type` matters only where impressions and rewards share a topic.
        self._publish(topic, msgspec.json.encode({"type": topic.removesuffix("s"), **event}))
        self.sent[kind] += 1
