"""The chart's schema. The worker ignores a misspelt variable, so Helm has to refuse its name."""

from collections.abc import Iterable
from typing import Any

from worker.cli.options import SPECS
from worker.schema.definitions import Definition

_SET_BY_THE_CHART = {"roles", "listen", "processes", "experiments", "mapping"}
_FILES = {"kafka_ssl_ca", "kafka_ssl_cert", "kafka_ssl_key", "kafka_oauth_token_file"}


def _keyed(names: Iterable[str], value: dict[str, Any]) -> dict[str, Any]:
    flags = sorted(name.replace("_", "-") for name in names)
    return {"type": "object", "propertyNames": {"enum": flags}, "additionalProperties": value}


def schema() -> dict[str, Any]:
    secrets = {name for name, spec in SPECS.items() if spec.secret}
    # A Redis URL is a secret only if it holds a password.
    plain = SPECS.keys() - _SET_BY_THE_CHART - _FILES - secrets | {"redis"}
    reference = {"type": ["object", "null"], "required": ["name", "key"]}
    experiment = {
        "propertyNames": {"enum": Definition.__struct_fields__},
        "required": ["arms"],
        # Helm would write the number 7 as 7.0.
        "properties": {"arms": {"type": "array", "items": {"type": "string"}}},
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "$comment": "Written by `make generate`, from deploy/generate/chart_schema.py.",
        "properties": {
            "settings": _keyed(plain, {"type": ["string", "number", "boolean", "null"]}),
            "secrets": _keyed(secrets, reference),
            "files": _keyed(_FILES, reference),
            "experiments": {"type": "object", "additionalProperties": experiment},
        },
    }
