"""Selection requests and their answers, the same through both doors."""

from collections.abc import Sequence
from typing import Annotated, Any, Generic, TypeVar

import msgspec
from msgspec import Meta, Struct

from worker.schema import limits
from worker.schema.documents import JSON_ERRORS, split_array, strip

HOLDOUT = "holdout"
Slots = Annotated[int, Meta(ge=1, le=limits.ARMS_PER_REQUEST)]


class Request(Struct, forbid_unknown_fields=True, kw_only=True, gc=False):
    experiment: limits.Name
    arms: Annotated[list[limits.Name], Meta(min_length=1, max_length=limits.ARMS_PER_REQUEST)] | None = None
    decision_id: limits.Name | None = None
    segment: limits.OptionalName = None
    user: limits.OptionalName = None

    # Not a field here; `RankRequest` makes it one. Zero asks for one answer, not a list.
    k = 0


class RankRequest(Request, kw_only=True):
    k: Slots


class TopicRequest(Request, kw_only=True):
    """One topic carries both kinds of request."""

    k: Slots = 0


class Answer(Struct, omit_defaults=True, gc=False):
    """Also a valid impression event."""

    experiment: str
    decision_id: str
    arm: str
    segment: str | None = None
    group: str | None = None
    propensity: float | None = None


class Problem(Struct):
    code: str
    message: str


class Failure(Struct):
    error: Problem


STATUSES = {
    "bad_request": 400,
    "limit_exceeded": 400,
    "unauthorized": 401,
    "forbidden": 403,
    "not_found": 404,
    "method_not_allowed": 405,
    "timeout": 408,
    "no_candidates": 409,
    "too_large": 413,
    "headers_too_large": 431,
    "unavailable": 503,
}


class RefusalError(Exception):
    """A request that gets an error object. `code` is a key of `STATUSES`."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.failure = Failure(Problem(code, message))


R = TypeVar("R", bound=Request)


class RequestReader(Generic[R]):
    def __init__(self, kind: type[R]) -> None:
        self._one = msgspec.json.Decoder(kind).decode
        either: Any = kind | list[kind]  # type: ignore[valid-type]
        self._any = msgspec.json.Decoder(either).decode

    def read(self, body: bytes) -> R | list[R | Failure]:
        """One request, or an array in which a bad element is a `Failure`."""
        found: R | list[R | Failure]
        try:
            found = self._any(body)
        except JSON_ERRORS:
            if not (body := strip(body)):
                raise RefusalError("bad_request", "the request is empty: send a JSON object") from None
            try:
                if not body.startswith(b"["):
                    return self._one(body)
                elements = split_array(body)
            except (*JSON_ERRORS, ValueError) as error:
                raise RefusalError("bad_request", str(error)) from None
            _check_size(len(elements))
            found = list(map(self._element, elements))
        if isinstance(found, list):
            _check_size(count_selections(found))
        return found

    def _element(self, element: bytes) -> R | Failure:
        try:
            return self._one(element)
        except JSON_ERRORS as error:
            return Failure(Problem("bad_request", str(error)))


def count_selections(requests: Sequence[Request | Failure]) -> int:
    """Each slot of a ranking is one, and so is a request that has failed."""
    return sum([getattr(request, "k", 0) or 1 for request in requests])


def _check_size(selections: int) -> None:
    if selections > limits.REQUESTS_PER_CALL:
        message = f"the call asks for {selections} selections; the limit is {limits.REQUESTS_PER_CALL}"
        raise RefusalError("limit_exceeded", message)
