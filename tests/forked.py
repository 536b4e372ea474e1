"""`python -m MODULE` in a process of its own, without the seconds that torch and MONAI take to import.

It is forked from a server that has imported those libraries, and nothing of ours. What a command imports, and in which
order, is not seen here: the tests of that start a new interpreter.
"""

import gc
import multiprocessing
import os
import runpy
import shutil
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

LIBRARIES = ["monai", "torch._dynamo", "torch.distributed.run", "numba", "SimpleITK", "pydicom", "scipy.ndimage"]
LOCAL_RENDEZVOUS = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]


def _run_as_main(module, arguments, cwd, environment, folder):
    gc.freeze()  # A collection would copy all of the server's memory.
    for descriptor, name in (1, "out"), (2, "err"):
        os.dup2(os.open(folder / name, os.O_WRONLY | os.O_APPEND), descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment | {"OMP_NUM_THREADS": "1"})
    sys.modules["torch"].set_num_threads(1)
    sys.argv[1:] = arguments
    sys.path[:] = [str(cwd), *(path for path in sys.path if Path(path) != Path(__file__).parent)]
    try:
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(1)


class Forked:
    """It starts at once. What it offers is named as in `subprocess.Popen`."""

    def __init__(self, module, *arguments, cwd="."):
        context, self.folder = multiprocessing.get_context("forkserver"), Path(tempfile.mkdtemp())
        context.set_forkserver_preload(LIBRARIES)
        for name in ("out", "err"):
            (self.folder / name).touch()
        given = module, [*map(str, arguments)], Path(cwd).absolute(), dict(os.environ), self.folder
        self.process = context.Process(target=_run_as_main, args=given)
        self.process.start()

    def poll(self):
        return self.process.exitcode

    def kill(self):
        self.process.kill()

    def communicate(self, timeout=300):
        self.process.join(timeout)
        is_late = self.process.is_alive()
        self.process.kill()
        out, err = ((self.folder / name).read_text() for name in ("out", "err"))
        shutil.rmtree(self.folder)
        assert not is_late, err
        return out, err


def run_forked(module, *arguments, status=0, cwd="."):
    process = Forked(module, *arguments, cwd=cwd)
    out, err = process.communicate()
    assert process.poll() == status, err
    return out, err


def forked_torchrun(*arguments, **options):
    """`torchrun ... -m PACKAGE ...`, whose ranks are forked too."""
    at = arguments.index("-m")
    ranks = "--start-method", "fork", "--run-path", Path(find_spec(arguments[at + 1]).origin).with_name("__main__.py")
    words = *LOCAL_RENDEZVOUS, *arguments[:at], *ranks, *arguments[at + 2 :]
    return run_forked("torch.distributed.run", *words, **options)
