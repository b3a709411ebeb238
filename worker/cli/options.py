"""Turns the fields of `Settings` into flags and environment variables."""

import dataclasses
import functools
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import click

from worker.settings import FileSecret, Scope, Settings, Spec

SPECS: dict[str, Spec] = {field.name: field.metadata["spec"] for field in dataclasses.fields(Settings)}
Command = Callable[..., None]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _option(name: str, help: str, **kind: Any) -> Callable[[Command], Command]:
    return click.option(
        flag(name), name, envvar=f"BANDIT_{name.upper()}", show_envvar=True, help=help, **kind
    )


def _value(name: str, given: dict[str, Any]) -> Any:
    text, path = given.pop(name), given.pop(f"{name}_file", None)
    text = " ".join(text) if SPECS[name].repeats else text
    try:
        if path and text:
            raise ValueError(f"give it or {flag(name)}-file, not both")
        if path:
            if not (secret := FileSecret.read(path)):
                raise ValueError(f"the file {path} is empty")
            return secret
        return SPECS[name].parse(text) if text else getattr(Settings, name)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint=flag(name)) from None


def with_settings(*scopes: Scope, also: Collection[str] = ()) -> Callable[[Command], Command]:
    """Gives a command the flags of these scopes and `also` of these settings, and passes it `settings`."""
    names = [name for name, spec in SPECS.items() if spec.scope in scopes or name in also]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**given: Any) -> None:
            command(settings=Settings(**{name: _value(name, given) for name in names}), **given)

        wrapped: Command = run
        for name in reversed(names):
            spec = SPECS[name]
            if spec.secret:
                readable = click.Path(exists=True, dir_okay=False, path_type=Path)
                wrapped = _option(f"{name}_file", f"Read {flag(name)} from a file.", type=readable)(wrapped)
            help = f"{spec.help} Default: {spec.default}." if spec.default else spec.help
            wrapped = _option(name, help, is_flag=spec.parse is bool, multiple=spec.repeats)(wrapped)
        return wrapped

    return decorate
