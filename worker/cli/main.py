"""The `bandit-worker` command. A subcommand is imported only when it runs, so each starts quickly."""

import importlib
import os
from typing import Any

import click

from worker.errors import UnavailableError, UserError

# Each is the module `worker.cli.NAME`, which defines `command`.
COMMANDS = {
    "serve": "Run the worker.",
    "demo": "Run local servers, a worker and simulated ad traffic.",
    "sandbox": "Run a local Kafka and Redis.",
    "apply": "Create or update the experiments of a TOML file.",
    "stats": "Show what each arm has earned.",
    "pause": "Stop choosing an arm.",
    "resume": "Choose a paused arm again.",
    "cut": "Take a time range out of an experiment's statistics.",
    "forget": "Free junk arms or segments from the caps.",
    "claim": "Let this store write the experiments topic.",
    "check": "Try the settings and say what to mend.",
    "peek": "Show how the newest records would be read; writes nothing.",
    "dead-letters": "List refused events by reason, or retry them.",
    "export": "Write the whole store to a file.",
    "import": "Load a store from an exported file.",
    "simulate": "Compare policies on simulated traffic.",
    "evaluate": "Judge policies on a log of past selections.",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"worker.cli.{cmd_name.replace('-', '_')}").command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> Any:
        # The arrays here are small: a pool of BLAS threads would only slow start-up and forks.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        try:
            return super().invoke(ctx)
        except (UserError, UnavailableError) as error:
            raise click.ClickException(str(error)) from None


@click.group(
    cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.version_option(package_name="bandit-worker")
def main() -> None:
    """A multi-armed bandit beside your ad pipeline: Kafka in, exact counts in Redis, selections out."""
