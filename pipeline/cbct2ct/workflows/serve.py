"""The DICOM node, put together from its parts."""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from cbct2ct.core.process import job, several
from cbct2ct.errors import Cbct2ctError, InputError, explained
from cbct2ct.io.atomic import LOCK_FILE, clear_partials, is_taken
from cbct2ct.io.node_settings import NodeSettings, read_node_settings
from cbct2ct.io.site import read_site
from cbct2ct.node.inbox import Inbox
from cbct2ct.node.notices import Notices
from cbct2ct.node.outbox import Outbox, stray_queues
from cbct2ct.node.receiver import Receiver
from cbct2ct.node.scheduler import Scheduler
from cbct2ct.node.watcher import Watcher
from cbct2ct.node.worker import Worker
from cbct2ct.node.worklist import Worklist
from cbct2ct.store import bundles
from cbct2ct.store.courses import COURSE_PREFIX
from cbct2ct.store.node import NODE_FOLDER, RECEIVED, WORKLIST, NodeRecord

_LAST_ANSWER_S = 3.0

logger = logging.getLogger(__name__)


@dataclass
class Node:
    """A node that is running: the `port` that it listens on, and its `worklist`."""

    port: int
    worklist: Path
    stopped: threading.Event = field(default_factory=threading.Event, repr=False)
    error: Cbct2ctError | None = field(default=None, repr=False)

    def wait(self) -> None:
        """Block until an interrupt. Raises if the node cannot go on, as with a bundle that does not load."""
        while not self.stopped.wait(0.5):  # Windows cannot interrupt a longer wait.
            pass
        if self.error:
            raise self.error

    def _start(self, run: Callable[[], None]) -> threading.Thread:
        def guarded() -> None:
            try:
                run()
            except Exception as error:  # Better to end than to seem alive.
                logger.debug("A part of the node failed:", exc_info=True)
                self.error = self.error or explained(error)
                self.stopped.set()

        (thread := threading.Thread(target=guarded, name="cbct2ct node", daemon=True)).start()
        return thread


@contextmanager
def serve(
    *,
    out: Path | str,
    port: int | None = None,
    site: Path | str | None = None,
    watch: Path | str | None = None,
    goals: Path | str | None = None,
    every_weekday: bool = False,
    bundle: str | Path | list[str | Path] = bundles.DEFAULT_BUNDLE,
    mask: str | None = None,
    deform_targets: bool = False,
    overrides: Mapping[str, Any] | None = None,
) -> Iterator[Node]:
    """Run a DICOM node for as long as the `with` block lasts. It does `course` on each case that is complete.

    Args:
        out: the folder that gets the results, the received files and the worklist.
        port, watch: the port to listen on, where 0 is any free one, and a folder to watch; in place of the site's.
        site: the site file, whose `node` section names the callers and the destinations.
        goals, every_weekday, bundle, mask, deform_targets, overrides: as for `course`.

    Example:
        >>> with cbct2ct.serve(out="node", port=0) as node:  # To go on until Ctrl-C, call node.wait().
        ...     node.port > 0, node.worklist.name
        (True, 'index.html')
    """
    overrides, out = dict(overrides or {}), Path(out).resolve()
    if chosen := overrides.keys() & {"overwrite", "ct", "rtstruct", "rtplan", "rtdose", "reg", "isocentre", "series"}:
        raise InputError(
            f"The setting {min(chosen)} is for one patient's export, and a node serves many. Leave it out."
        )
    site, goals = (Path(given).absolute() if given else None for given in (site, goals))
    show_names, settings = read_site(site, goals).show_names, read_node_settings(site)
    settings = replace(
        settings, port=settings.port if port is None else port, watch=Path(watch) if watch else settings.watch
    )
    for one in several(bundle):
        bundles.weights_file(bundles.find_bundle(one))
    options: dict[str, Any] = {
        "out": out,
        "site": site,
        "goals": goals,
        "every_weekday": every_weekday,
        "bundle": bundle,
        "mask": mask,
    }
    options |= {"deform_targets": deform_targets, "overrides": overrides, "overwrite": False, "series": ()}
    worker = Worker(options, lambda line: logger.debug("%s", line))
    with job("serve"), _claimed(out, settings), _running(out, settings, worker, show_names) as node:
        yield node


@contextmanager
def _claimed(out: Path, settings: NodeSettings) -> Iterator[None]:
    if watch := settings.watch and settings.watch.resolve():
        if not watch.is_dir():
            raise InputError(f"The folder to watch, {watch}, is not there. Check the path, or mount the share.")
        if watch.is_relative_to(out) or out.is_relative_to(watch):
            raise InputError("The watched folder and the output folder lie inside each other. Keep them apart.")
    if out.is_file():
        raise InputError(f"{out} is a file. Give a folder for the output.")
    if not NodeRecord.find(out / NODE_FOLDER) and (
        taken := [one for one in (WORKLIST, RECEIVED) if is_taken(out / one)]
    ):
        raise InputError(f"{out / taken[0]} was not written by a node. Move it, or choose another output folder.")
    (out / NODE_FOLDER).mkdir(parents=True, exist_ok=True)
    with ExitStack() as held:
        try:
            held.enter_context(FileLock(out / NODE_FOLDER / LOCK_FILE, timeout=1))
        except Timeout:
            raise InputError(f"Another node is running in {out}. Stop it, or choose another output folder.") from None

        def tidy() -> None:
            clear_partials(out, out / RECEIVED, *out.glob(f"{COURSE_PREFIX}*"))

        tidy()
        held.callback(tidy)
        yield


@contextmanager
def _running(out: Path, settings: NodeSettings, worker: Worker, show_names: bool) -> Iterator[Node]:
    inbox, notices, node = Inbox(out), Notices(), Node(0, out / WORKLIST)
    outboxes = [Outbox(one, settings, out, inbox.mark_own) for one in settings.destinations]
    if stray := stray_queues(out, outboxes):
        notices.add(
            f"{stray} result(s) are queued for a destination that the site file no longer names, and stay unsent."
        )
    scheduler = Scheduler(settings, out, inbox, outboxes, notices, worker, node.stopped)
    watcher = settings.watch and Watcher(settings.watch.resolve(), settings, out, inbox, notices)

    def about() -> str:
        listens = (
            f"{settings.ae_title} listens on {settings.address}, port {node.port}{', with TLS' * bool(settings.tls)}."
        )
        sends = ", ".join(one.name for one in settings.destinations)
        waits = (
            f" {count} file(s) in the watched folder are waited for."
            if (count := watcher and watcher.unfinished)
            else ""
        )
        return f"{listens} {f'Results go to {sends}.' if sends else 'Results are sent nowhere.'}{waits}"

    worklist, threads, senders = Worklist(out, scheduler, notices, about=about, show_names=show_names), [], []
    try:
        with Receiver(settings, inbox, notices).listening() as node.port:
            worklist.write()
            logger.info("%s The worklist is %s.", about(), node.worklist)
            senders += [node._start(one.run) for one in outboxes]
            threads += [node._start(scheduler.run), node._start(lambda: worklist.run(node.stopped))]
            threads += [node._start(lambda: watcher.run(node.stopped))] if watcher else []
            yield node
    finally:
        node.stopped.set()
        worker.stop()
        for outbox in outboxes:
            outbox.stop()
        for outbox, thread in zip(outboxes, senders, strict=False):
            thread.join(_LAST_ANSWER_S)  # An object whose answer is lost is sent twice.
            outbox.cut()
        for thread in (*senders, *threads):
            thread.join(_LAST_ANSWER_S)
        if node.port:
            worklist.write(is_running=False)
            logger.info("The node has stopped.")
