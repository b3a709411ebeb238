"""Settings written as text, for a `bandit-worker` in another process and for this one alike."""

import dataclasses
import os
import sys
from collections.abc import Mapping

from worker.settings import Settings

# -P: a folder named `worker` in the current directory must not stand in for this package.
CLI = [sys.executable, "-P", "-m", "worker"]


def variables(options: Mapping[str, object]) -> dict[str, str]:
    return {f"BANDIT_{name.upper()}": str(value) for name, value in options.items() if value is not None}


def environment(options: Mapping[str, object]) -> dict[str, str]:
    """Our environment with these settings and no others."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("BANDIT_")}
    return inherited | variables(options)


def parse(options: Mapping[str, object]) -> Settings:
    given = [field for field in dataclasses.fields(Settings) if options.get(field.name) is not None]
    return Settings(**{field.name: field.metadata["spec"].parse(str(options[field.name])) for field in given})
