import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from cbct2ct.cli.app import main


@pytest.fixture(scope="session")
def real_data():
    """The folder of real scans that CBCT2CT_DATA names. Tests that need it are skipped without it."""
    if not os.environ.get("CBCT2CT_DATA"):
        pytest.skip("CBCT2CT_DATA is not set")
    return Path(os.environ["CBCT2CT_DATA"])


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run the command in this process, and give its `status`, `out` and `err`."""

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["cbct2ct", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        return SimpleNamespace(status=stop.value.code or 0, out=out, err=err)

    return run
