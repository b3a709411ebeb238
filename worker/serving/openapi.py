"""The OpenAPI description, made from the structs that the worker really reads and writes."""

from functools import cache
from importlib.metadata import version
from typing import Any

import msgspec

from worker.schema import limits
from worker.schema.definitions import Definition
from worker.schema.reports import Described, Report, Summary
from worker.schema.requests import Answer, Failure, RankRequest, Request

_NAME = {"type": "string", "minLength": 1, "maxLength": limits.NAME_BYTES}
_EXPERIMENT = "/v1/experiments/{name}"


def _ref(kind: type) -> dict[str, Any]:
    return {"$ref": f"#/components/schemas/{kind.__name__}"}


def _array(*items: dict[str, Any]) -> dict[str, Any]:
    return {"type": "array", "items": {"anyOf": items}, "maxItems": limits.REQUESTS_PER_CALL}


def _one_or_many(one: dict[str, Any], *also: dict[str, Any]) -> dict[str, Any]:
    return {"anyOf": [one, _array(one, *also)]}


def _json(schema: dict[str, Any]) -> dict[str, Any]:
    return {"content": {"application/json": {"schema": schema}}}


_OBJECT = _json({"type": "object"})
_DESCRIBED = _json(_ref(Described))
# Path, method, summary, body, answer.
_CALLS: list[tuple[str, str, str, dict[str, Any] | None, dict[str, Any]]] = [
    (
        "/v1/select",
        "post",
        "Choose an arm",
        _json(_one_or_many(_ref(Request))),
        _json(_one_or_many(_ref(Answer), _ref(Failure))),
    ),
    (
        "/v1/rank",
        "post",
        "Choose k different arms, best first",
        _json(_one_or_many(_ref(RankRequest))),
        _json(_one_or_many(_array(_ref(Answer)), _ref(Failure))),
    ),
    (
        "/v1/experiments",
        "get",
        "List the experiments",
        None,
        _json({"type": "array", "items": _ref(Summary)}),
    ),
    (_EXPERIMENT, "get", "An experiment's definition and figures", None, _json(_ref(Report))),
    (
        _EXPERIMENT,
        "put",
        "Declare or change an experiment; its counts stay",
        _json({"$ref": "#/components/schemas/DefinitionChange"}),
        _DESCRIBED,
    ),
    (_EXPERIMENT, "delete", "Remove the definition; with purge, the counts too", None, _DESCRIBED),
    (_EXPERIMENT + "/arms/{arm}/pause", "post", "Stop choosing an arm", None, _DESCRIBED),
    (_EXPERIMENT + "/arms/{arm}/resume", "post", "Choose a paused arm again", None, _DESCRIBED),
    ("/v1/status", "get", "The pipeline's health", None, _OBJECT),
    ("/metrics", "get", "Prometheus metrics", None, {"content": {"text/plain": {}}}),
    ("/", "get", "The status page", None, {"content": {"text/html": {}}}),
    ("/healthz", "get", "Whether the process lives", None, _OBJECT),
    ("/readyz", "get", "Whether the worker has started", None, _OBJECT),
]
_QUERIES = {
    (_EXPERIMENT, "get"): {"name": "segment", "in": "query", "schema": _NAME | {"minLength": 0}},
    (_EXPERIMENT, "delete"): {"name": "purge", "in": "query", "schema": {"type": "boolean"}},
}


def _change(definition: dict[str, Any]) -> dict[str, Any]:
    """The schema of a definition in which any field may be left out, and any that has a default be null."""
    fields = {
        field: {
            "anyOf": [{key: value for key, value in schema.items() if key != "default"}, {"type": "null"}]
        }
        for field, schema in definition["properties"].items()
    }
    return definition | {
        "title": "DefinitionChange",
        "description": "A field left out is kept, and a null one is reset. A new experiment needs arms.",
        "properties": fields | {"arms": definition["properties"]["arms"]},
        "required": [],
    }


@cache
def specification() -> dict[str, Any]:
    types = (Request, RankRequest, Answer, Failure, Definition, Described, Summary, Report)
    _, components = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    components["DefinitionChange"] = _change(components["Definition"])
    paths: dict[str, dict[str, Any]] = {}
    for path, method, summary, body, answer in _CALLS:
        names = [name for name in ("name", "arm") if f"{{{name}}}" in path]
        parameters = [{"name": name, "in": "path", "required": True, "schema": _NAME} for name in names]
        operation = paths.setdefault(path, {})[method] = {
            "summary": summary,
            "parameters": parameters + ([_QUERIES[path, method]] if (path, method) in _QUERIES else []),
            "responses": {
                "200": {"description": "Done", **answer},
                "default": {"description": "Refused", **_json(_ref(Failure))},
            },
        }
        if body:
            operation["requestBody"] = {"required": True, **body}
        if path.endswith("z"):
            operation["security"] = []
    return {
        "openapi": "3.1.0",
        "info": {"title": "bandit-worker", "version": version("bandit-worker")},
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
        "security": [{"token": []}, {}],
    }
