"""`cbct2ct bundles`."""

from typing import Annotated

import typer

from cbct2ct.cli.console import print_table


def bundles(name: Annotated[str | None, typer.Argument(help="Print this bundle's folder alone.")] = None) -> None:
    """List the installed bundles and their folders, which `monai.bundle run` needs."""
    from cbct2ct.io.bundle import WEIGHTS, find_bundle, stock_bundles

    if name:
        return typer.echo(find_bundle(name))
    rows = [(name, "yes" if (root / WEIGHTS).is_file() else "no", root) for name, root in stock_bundles().items()]
    print_table(("Bundle", "Trained", "Folder"), rows)
