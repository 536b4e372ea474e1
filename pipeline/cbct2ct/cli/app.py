"""The `cbct2ct` command."""

import logging
import sys
from typing import Annotated

import typer

from cbct2ct import __version__
from cbct2ct.cli.console import messages
from cbct2ct.cli.evaluate import evaluate
from cbct2ct.errors import user_error

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


class _MessageHandler(logging.Handler):
    """Logs through the console, so that lines and progress bars do not overwrite each other."""

    def emit(self, record: logging.LogRecord) -> None:
        messages.print(("Warning: " if record.levelno == logging.WARNING else "") + record.getMessage())


@app.callback(invoke_without_command=True)
def _start(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    """Synthetic CT from radiotherapy cone-beam CT."""
    if version:
        typer.echo(__version__)
        raise typer.Exit


app.command()(evaluate)


def main() -> None:
    logger = logging.getLogger("cbct2ct")
    logger.handlers, logger.propagate = [_MessageHandler()], False
    logger.setLevel(logging.INFO)
    try:
        app(prog_name="cbct2ct")
    except Exception as error:
        known = user_error(error)
        if known is None:
            raise
        messages.print(f"Error: {known}")
        sys.exit(known.exit_status)
