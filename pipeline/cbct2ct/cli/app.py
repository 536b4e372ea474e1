"""The `cbct2ct` command."""

import inspect
import logging
import sys
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any

import typer
from typer import Option

from cbct2ct import __version__
from cbct2ct.cli import commissioning, courses, doses, scans, training
from cbct2ct.cli.console import MessageHandler, messages
from cbct2ct.cli.process import tune_process
from cbct2ct.errors import ConfigError, explained, user_error

_INTERRUPTED = 130
_Verbose = Annotated[bool, Option("--verbose", help="Show the steps, their times, and a bug's traceback.")]

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.callback(invoke_without_command=True, context_settings={"help_option_names": ["-h", "--help"]})
def _start(
    context: typer.Context,
    version: Annotated[bool, Option("--version", help="Print the version.")] = False,
    verbose: _Verbose = False,
) -> None:
    """Synthetic CT from radiotherapy cone-beam CT."""
    if version:
        typer.echo(__version__)
        raise typer.Exit
    _show_steps(context, verbose)


def _show_steps(context: typer.Context, verbose: bool) -> None:
    if verbose:
        context.obj.least_level = logging.DEBUG


def _add(command: Callable) -> None:
    """Give it `--verbose`, and the bundle's settings as further options if it takes the context."""
    own = inspect.signature(command).parameters

    @wraps(command)
    def run(context: typer.Context, verbose: bool, **given: Any) -> None:
        _show_steps(context, verbose)
        command(**given, **{"context": context} if "context" in own else {})

    shared = inspect.signature(_start).parameters
    parameters = {"context": shared["context"], **own, "verbose": shared["verbose"]}
    run.__signature__ = inspect.Signature(list(parameters.values()))  # type: ignore[attr-defined]
    run.__annotations__ = command.__annotations__ | {"context": typer.Context, "verbose": _Verbose}
    settings = {"allow_extra_args": True, "ignore_unknown_options": True} if "context" in own else None
    summary = str(command.__doc__).partition("\n")[0]  # Given in full, or it would be cut off at the line's end.
    app.command(context_settings=settings, short_help=summary)(run)


_COMMANDS: list[Callable] = [training.demo, scans.inspect, scans.convert, scans.dose, courses.course, courses.serve]
_COMMANDS += [doses.gamma, doses.dvh, doses.compare_dose, training.simulate, training.prepare, training.train]
_COMMANDS += [training.evaluate, training.compare, training.export, training.bundles]
_COMMANDS += [commissioning.commission, scans.register, scans.mask, training.fetch_weights]
for _command in _COMMANDS:
    _add(_command)


def main() -> None:
    """Run the command, and end with its exit status."""
    tune_process()
    logger, handler = logging.getLogger("cbct2ct"), MessageHandler()
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.DEBUG)
    try:
        app(prog_name="cbct2ct", obj=handler)
    except SystemExit as stop:
        if stop.code == _INTERRUPTED:
            messages.print("Stopped. Finished cases and checkpoints are kept; repeat the command to go on.")
        raise
    except Exception as error:
        if isinstance(user_error(error), ConfigError | None):
            logger.debug("The command failed:", exc_info=True)
        messages.print(f"Error: {(known := explained(error))}")
        sys.exit(known.exit_status)
    finally:
        handler.end_bar()
