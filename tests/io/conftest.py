import signal
from contextlib import contextmanager

import pytest


@pytest.fixture
def full_disk():
    """Within this context, writing fails once a file reaches `size` bytes."""
    resource = pytest.importorskip("resource")

    @contextmanager
    def limited(size):
        limit, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, limit[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limit)
            signal.signal(signal.SIGXFSZ, handler)

    return limited
