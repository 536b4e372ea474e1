import subprocess
import time
from types import SimpleNamespace

import pytest

from cbct2ct.io.node_settings import TLS
from cbct2ct.node.inbox import Inbox
from cbct2ct.node.notices import Notices


@pytest.fixture
def parts(tmp_path):
    inbox, notices = Inbox(out := tmp_path / "out"), Notices()
    return SimpleNamespace(
        out=out,
        inbox=inbox,
        notices=notices,
        kept=lambda: sorted(inbox.folder.glob("p-*/[!.]*/*.dcm")),
        said=lambda: " ".join(one.message for one in notices.recent()),
    )


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    """The `node`, a `friend` and a `stranger`. All trust the first two."""
    folder, names = tmp_path_factory.mktemp("tls"), ("node", "friend", "stranger")
    for name in names:
        options = f"-keyout {name}.key -out {name}.pem -subj /CN={name} -addext subjectAltName=IP:127.0.0.1"
        options += " -addext keyUsage=digitalSignature,keyCertSign -newkey ec -pkeyopt ec_paramgen_curve:P-256"
        subprocess.run(
            ["openssl", "req", "-x509", "-nodes", *options.split()], cwd=folder, check=True, capture_output=True
        )
    (folder / "trusted.pem").write_text("".join((folder / f"{name}.pem").read_text() for name in names[:2]))
    return {name: TLS(folder / f"{name}.pem", folder / f"{name}.key", folder / "trusted.pem") for name in names}


@pytest.fixture
def clock(monkeypatch):
    """Time that can `skip` ahead."""
    now, skipped = time.time, []
    monkeypatch.setattr(time, "time", lambda: now() + sum(skipped))
    return SimpleNamespace(skip=skipped.append)
