"""The HTTP calls other than selection: experiments, metrics, probes and the status page."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from typing import Any, Literal, NamedTuple, TypeVar
from urllib.parse import parse_qsl, unquote

import msgspec
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from worker.errors import UnavailableError, UserError
from worker.schema import limits
from worker.schema.changes import patched
from worker.schema.definitions import Record
from worker.schema.documents import JSON_ERRORS, strip
from worker.schema.requests import RefusalError
from worker.serving import page
from worker.serving.openapi import specification
from worker.serving.report import Figures, describe, summarise
from worker.serving.scrape import Scraper
from worker.serving.shard_snapshot import INTERVAL
from worker.serving.snapshot import Snapshot
from worker.telemetry.board import Slot

T = TypeVar("T")
Headers = tuple[tuple[bytes, bytes], ...]
JSON: Headers = ((b"content-type", b"application/json"),)


class Response(NamedTuple):
    status: int
    body: bytes
    headers: Headers = JSON


class Call(NamedTuple):
    names: list[str]  # from the path
    query: dict[str, str]
    body: bytes


class Route(NamedTuple):
    handle: Callable[[Call], Awaitable[Any]]
    right: Literal["none", "read", "change"]
    parameters: tuple[str, ...] = ()


class Api:
    def __init__(self, slot: Slot, is_ready: Callable[[], bool]) -> None:
        self._slot, self._is_ready = slot, is_ready
        self._loaded: tuple[Snapshot, Scraper] | None = None
        experiment = "/v1/experiments/([^/]+)"
        routes = {
            "/healthz": {"GET": Route(self._healthy, "none")},
            "/readyz": {"GET": Route(self._ready, "none")},
            "/": {"GET": Route(self._page, "read")},
            "/metrics": {"GET": Route(self._metrics, "read")},
            "/openapi.json": {"GET": Route(self._openapi, "read")},
            "/v1/status": {"GET": Route(self._status, "read")},
            "/v1/experiments": {"GET": Route(self._list, "read")},
            experiment: {
                "GET": Route(self._get, "read", ("segment",)),
                "PUT": Route(self._put, "change"),
                "DELETE": Route(self._delete, "change", ("purge",)),
            },
            f"{experiment}/arms/([^/]+)/(pause|resume)": {"POST": Route(self._pause, "change")},
        }
        self._routes = {re.compile(path): methods for path, methods in routes.items()}

    def load(self, snapshot: Snapshot) -> None:
        self._loaded = snapshot, Scraper(snapshot, self._slot.board)

    def match(self, raw_path: bytes) -> tuple[dict[str, Route], list[str]]:
        """By the path as it was sent, so that a name may hold an encoded slash."""
        for pattern, methods in self._routes.items():
            if found := pattern.fullmatch(raw_path.decode("latin-1")):
                return methods, list(found.groups())
        raise RefusalError("not_found", "there is no such path; in a name, write / as %2F")

    async def run(self, route: Route, names: list[str], query: bytes, body: bytes) -> Response:
        try:
            names = [limits.checked_name(unquote(name, errors="strict"), "name") for name in names]
            given = dict(parse_qsl(query.decode(), keep_blank_values=True, errors="strict"))
            if route.parameters and (unknown := given.keys() - route.parameters):
                raise RefusalError("bad_request", f"unknown parameter `{min(unknown)}`")
            result = await route.handle(Call(names, given, body))
        except UnicodeDecodeError:
            raise RefusalError("bad_request", "the URL is not UTF-8") from None
        except limits.LimitError as error:
            raise RefusalError("limit_exceeded", str(error)) from None
        return result if isinstance(result, Response) else Response(200, msgspec.json.encode(result))

    @property
    def _state(self) -> tuple[Snapshot, Scraper]:
        if self._loaded is None:
            raise not_ready()
        return self._loaded

    async def _healthy(self, call: Call) -> Any:
        return {"status": "ok"}

    async def _ready(self, call: Call) -> Any:
        if not self._is_ready():
            raise not_ready()
        return {"status": "ready"}

    async def _page(self, call: Call) -> Response:
        return Response(200, *page.document())

    async def _openapi(self, call: Call) -> Any:
        return specification()

    async def _metrics(self, call: Call) -> Response:
        return Response(
            200, await self._state[1].scrape(), ((b"content-type", CONTENT_TYPE_PLAIN_0_0_4.encode()),)
        )

    async def _status(self, call: Call) -> Any:
        """The pipeline's metrics by name; those with a label, by its value."""
        status: dict[str, Any] = {"now": self._state[0].clock()}
        for sample in (
            sample
            for family in self._state[1].health()
            if family.type != "histogram"
            for sample in family.samples
        ):
            name = sample.name.removeprefix("bandit_")
            for label in sample.labels.values():
                status.setdefault(name, {})[label] = sample.value
            status.setdefault(name, sample.value)
        return status

    async def _list(self, call: Call) -> Any:
        await self._state[0].freshen()
        return list(map(summarise, self._state[0].experiments()))

    async def _get(self, call: Call) -> Any:
        snapshot, (name,) = self._state[0], call.names
        await snapshot.freshen([snapshot.shard_of(name)])
        if not (experiment := snapshot.find(name)):
            raise _unknown(name)
        figures = Figures(experiment, limits.optional_name(call.query.get("segment"), "segment"))
        return await asyncio.to_thread(figures.report)

    async def _put(self, call: Call) -> Any:
        store, (name,) = self._state[0].store, call.names

        def change(old: Record) -> Record:
            return msgspec.structs.replace(old, definition=patched(old.definition, given))

        try:
            given = msgspec.json.decode(strip(call.body), type=dict[str, Any])
            return describe(name, await self._change(name, lambda: store.edit(name, change)))
        except JSON_ERRORS as error:
            raise RefusalError("bad_request", str(error)) from None

    async def _delete(self, call: Call) -> Any:
        snapshot, (name,) = self._state[0], call.names
        store, purge = snapshot.store, call.query.get("purge", "false").lower()
        if purge not in ("true", "false"):
            raise RefusalError("bad_request", "`purge` must be true or false")
        await snapshot.freshen([snapshot.shard_of(name)])
        if not snapshot.find(name):
            raise _unknown(name)
        return describe(
            name,
            await self._change(
                name, lambda: store.purge(name) if purge == "true" else store.define(name, None)
            ),
        )

    async def _pause(self, call: Call) -> Any:
        snapshot, (name, arm, verb) = self._state[0], call.names
        await snapshot.freshen([snapshot.shard_of(name)])
        experiment = snapshot.shard_of(name).experiments.get(name)
        if not experiment or not (experiment.exists or experiment.arms):
            raise _unknown(name)
        # An arm may be paused before its first request. To resume one that nobody knows is a typing mistake.
        if verb == "resume" and arm not in experiment.arms and arm not in experiment.tally.arms:
            raise RefusalError("not_found", f"the experiment {name!r} has no arm {arm!r}")
        return describe(
            name, await self._change(name, lambda: snapshot.store.set_paused(name, arm, verb == "pause"))
        )

    async def _change(self, name: str, change: Callable[[], T]) -> T:
        """When this returns, the change is in force in this worker's processes."""
        snapshot = self._state[0]
        try:
            result = await asyncio.to_thread(change)
        except (UnavailableError, UserError) as error:
            raise RefusalError("unavailable", f"{error}; try again") from None
        self._slot["changes"] += 1  # the responders look at this before they answer
        await snapshot.shard_of(name).refresh()
        if snapshot.store.settings.processes > 1:
            await asyncio.sleep(1.5 * INTERVAL)
        return result


def _unknown(name: str) -> RefusalError:
    return RefusalError("not_found", f"there is no experiment {name!r}")


def not_ready() -> RefusalError:
    return RefusalError("unavailable", "the worker is starting: its log says what it waits for")
