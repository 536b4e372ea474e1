"""The `cbct2ct` command."""

import logging
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from cbct2ct import __version__
from cbct2ct.cli.bundles import bundles
from cbct2ct.cli.compare import compare
from cbct2ct.cli.compare_dose import compare_dose
from cbct2ct.cli.console import MessageHandler, messages
from cbct2ct.cli.convert import convert, dose
from cbct2ct.cli.demo import demo
from cbct2ct.cli.dvh import dvh
from cbct2ct.cli.evaluate import evaluate
from cbct2ct.cli.export import export
from cbct2ct.cli.fetch_weights import fetch_weights
from cbct2ct.cli.gamma import gamma
from cbct2ct.cli.inspect import inspect
from cbct2ct.cli.mask import mask
from cbct2ct.cli.options import TAKES_OVERRIDES
from cbct2ct.cli.prepare import prepare
from cbct2ct.cli.process import tune_process
from cbct2ct.cli.register import register
from cbct2ct.cli.simulate import simulate
from cbct2ct.cli.train import train
from cbct2ct.errors import user_error

_INTERRUPTED = 130

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.callback(invoke_without_command=True)
def _start(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    """Synthetic CT from radiotherapy cone-beam CT."""
    if version:
        typer.echo(__version__)
        raise typer.Exit


_COMMANDS: list[Callable] = [demo, inspect, convert, dose, gamma, dvh, compare_dose, simulate, prepare, train, evaluate]
_COMMANDS += [compare, export, bundles, register, mask, fetch_weights]
for command in _COMMANDS:
    settings = TAKES_OVERRIDES if "context" in command.__annotations__ else None
    summary = str(command.__doc__).partition("\n")[0]  # Given in full, or it would be cut off at the line's end.
    app.command(context_settings=settings, short_help=summary)(command)


def main() -> None:
    tune_process()
    logger = logging.getLogger("cbct2ct")
    handler = MessageHandler()
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.DEBUG)
    try:
        app(prog_name="cbct2ct")
    except SystemExit as stop:
        if stop.code == _INTERRUPTED:
            messages.print("Stopped. Finished cases and checkpoints are kept; repeat the command to go on.")
        raise
    except Exception as error:
        known = user_error(error)
        if known is None:
            raise
        messages.print(f"Error: {known}")
        sys.exit(known.exit_status)
    finally:
        handler.end_bar()
