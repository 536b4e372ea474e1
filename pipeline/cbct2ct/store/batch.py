"""A batch of cases, each with an output folder that appears whole or not at all."""

import logging
import re
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any

from cbct2ct import __version__
from cbct2ct.cases.case import Case
from cbct2ct.checks.inputs import REFUSED
from cbct2ct.core.process import rank_and_world_size
from cbct2ct.errors import InputError, LimitError, explained, user_error
from cbct2ct.io.atomic import atomic_folder, is_taken
from cbct2ct.io.files import File, content_hash
from cbct2ct.io.images import size_error
from cbct2ct.store.records import digest, read_json
from cbct2ct.store.results import CaseRecord, ConversionResult, Outcome
from cbct2ct.store.summary import read_summary

REPLACED = ".replaced"
_SERIES_ID = re.compile(r"(?<=-)s[0-9a-f]{8}$")

logger = logging.getLogger(__name__)


@dataclass
class Job:
    """A case on its way through the batch."""

    case: Case
    identity: dict[str, Any] = field(default_factory=dict)
    replaces: bool = False
    finished_record: CaseRecord | None = None
    loading: Future = field(default_factory=Future)


def refuse_oversized(cases: Sequence[Case], out: Path) -> None:
    """Stop at once if every case is past a limit. One among others fails alone; so does one whose result has to go."""
    errors = []
    for case in cases:
        error = size_error(case.cbct) or (case.ct and size_error(case.ct))
        if not error or (out / case.name).exists():
            return
        errors.append(LimitError(f"{case.name}: {error}"))
    if errors:
        raise errors[0]


def source_id(case: Case) -> str:
    """What tells a case's CBCT from another of the same name."""
    return digest(case.cbct.series.id if case.cbct.series else case.cbct.path.resolve())


def under_earlier_names(cases: Sequence[Case], out: Path) -> list[Case]:
    """A DICOM case keeps the name of its result in `out`, though a new scan in its folder would give it another."""
    names, earlier = {case.name.casefold() for case in cases}, {}
    renamed = [case for case in cases if case.cbct.series and case.name.endswith(case.cbct.series.id)]
    if ids := {case.cbct.series.id for case in renamed if case.cbct.series and not (out / case.name).exists()}:
        for path in out.glob(f"[!.]*/{ConversionResult.FILE}"):
            own_id = _SERIES_ID.search(path.parent.name)  # A year's results are too many to read for each new scan.
            if path.parent.name.casefold() not in names and (not own_id or own_id[0] in ids):
                with suppress(InputError):
                    record = ConversionResult.read(path.parent)
                    earlier[record.source_id] = record.case == path.parent.name and record.case
    kept = {case.name: earlier.get(source_id(case)) for case in renamed if not (out / case.name).exists()}
    return [replace(case, name=kept.get(case.name) or case.name) for case in cases]


class Batch:
    """Skips cases whose input and `settings` are unchanged, and redoes the others.

    An outdated result moves to `.replaced/`. With `overwrite`, every case is redone, and its old result is deleted
    unless someone has changed it. The caller holds `folder_lock` from the first case to the summary.
    """

    def __init__(
        self, cases: Sequence[Case], out: Path, record_type: type[CaseRecord], *, settings: Any, overwrite: bool = False
    ) -> None:
        self.cases, self.out, self.record_type = cases, out.resolve(), record_type
        self.settings, self.overwrite = settings, overwrite
        rank, world_size = rank_and_world_size()
        self.own_indices = range(rank, len(cases), world_size)
        self.outcomes: list[Outcome] = []
        self._known_hashes: dict[str, str] = {}  # So that the time for a new day does not grow with the earlier ones.
        refuse_oversized(cases, self.out)
        self._refuse_collisions()

    def _refuse_collisions(self) -> None:
        if self.out.is_file():
            raise InputError(f"{self.out} is a file. Give a folder for the output.")
        names = {case.name for case in self.cases}
        for case in self.cases:
            folder = self.out / case.name
            scans = [scan.path for scan in (case.cbct, case.ct, case.mask) if scan]
            for given in filter(None, (*scans, case.transform, *dict(case.rt_given).values())):
                path = given.resolve()
                if path != self.out and path.is_relative_to(self.out) and path.relative_to(self.out).parts[0] in names:
                    raise InputError(f"The output would replace the input {given}. Choose another output folder.")
            if not self.record_type.find(folder) and is_taken(folder):
                raise InputError(
                    f"{folder} holds something that this job did not write. Move it, or choose another output folder."
                )
        read_summary(self.out)

    def jobs(self, load: Callable[[int], Any], is_large: Callable[[Any], bool] = lambda _: False) -> Iterator[Job]:
        """This rank's cases. `load(index)` runs one case ahead in a thread, but not beside a case that `is_large`."""
        logger.debug("%d case(s)", len(self.own_indices), extra={"progress": (0, len(self.own_indices))})
        with ThreadPoolExecutor(1) as loader:
            previous: Job | None = None
            for index in self.own_indices:
                is_loaded = previous and not previous.loading.exception() and not previous.finished_record
                if previous and is_loaded and is_large(previous.loading.result()):
                    yield previous
                    previous = None
                job = Job(self.cases[index])
                job.loading = loader.submit(self._load, job, load, index)
                if previous:
                    yield previous
                previous = job
            if previous:
                yield previous

    def _load(self, job: Job, load: Callable[[int], Any], index: int) -> Any:
        case, folder = job.case, self.out / job.case.name
        record, source, settings_id = (
            self.record_type.find(folder),
            source_id(case),
            digest([__version__, self.settings]),
        )
        same_source = not record or record.source_id == source
        if record and not self.overwrite:
            self._known_hashes |= {state: record.sha256[role] for role, state in record.file_states.items()}
        can_stay = record and not self.overwrite and record.files == self._sizes(folder, record.files)
        if (
            record
            and can_stay
            and case.open_roles
            and record.settings_id == settings_id
            and case.still_offers(record.used, record.sha256, self._known_hashes)
        ):
            job.finished_record = record  # Files that came later do not put it in doubt.
            return None
        # A scan that is merely out of reach leaves its result alone.
        job.replaces = same_source and case.cbct.path.exists()
        if case.refusal:
            raise InputError(case.refusal)
        states = case.file_states()
        hashes = case.content_hashes(self._known_hashes, states)
        if record and not (same_source or self.overwrite or record.sha256.get("cbct") == hashes["cbct"]):
            raise InputError(
                f"{folder} holds the result of another scan of this name. Choose another output folder, "
                "or use --overwrite."
            )
        fingerprint = digest([settings_id, hashes, case.choices()])
        job.identity = {"source_id": source, "sha256": hashes, "fingerprint": fingerprint, "settings_id": settings_id}
        job.identity |= {"file_states": states}
        job.replaces = True
        if record and can_stay:
            as_before = case.hashes_as_before(hashes, record.sha256)
            if record.fingerprint == digest([settings_id, as_before, case.choices()]):
                job.finished_record = record
                return None
        return load(index)

    def _seal(self, folder: Path, content: Mapping[str, Any]) -> str:
        files = [File.at(folder / name) for name in self._files(folder)]
        return digest([{**content, "seal": ""}, self._files(folder), content_hash(files, name=folder, any_order=False)])

    def _files(self, folder: Path) -> dict[str, int]:
        names = {path.relative_to(folder).as_posix() for path in folder.rglob("*")}
        return self._sizes(folder, sorted(names - {self.record_type.FILE}))

    @staticmethod
    def _sizes(folder: Path, names: Iterable[str]) -> dict[str, int]:
        return {name: (folder / name).stat().st_size for name in names if (folder / name).is_file()}

    def finish(self, job: Job, write: Callable[[Any, Path], CaseRecord]) -> Outcome:
        """Call `write(loaded, folder)`, which returns the case's record. A failure becomes a check, not an error."""
        name, folder, started, error = job.case.name, self.out / job.case.name, time.perf_counter(), None
        try:
            job.loading.exception()  # Waits.
            record = job.finished_record or self._replace(job, folder, write)
        except Exception as cause:
            if not user_error(cause):
                logger.debug("%s failed:", name, exc_info=True)
            error = explained(cause)
            error = type(error)(job.case.masked(str(error)))
            checks = list(dict.fromkeys([REFUSED(error), *job.case.checks]))
            record = self.record_type(
                case=name, checks=checks, inputs=job.case.reasons_for_inputs(), used=job.case.sources()
            )
        status = "failed" if error else "skipped" if job.finished_record else "done"
        seconds = 0.0 if job.finished_record else time.perf_counter() - started
        outcome = Outcome(name, status, folder, record, seconds, error)
        job.loading = Future()  # Frees the volumes.
        self.outcomes.append(outcome)
        progress = {"progress": (len(self.outcomes), len(self.own_indices))}
        level = logging.DEBUG if error and len(self.cases) == 1 else logging.INFO  # `raise_failures` will say it.
        ending = status if error else f"{status}, {outcome.verdict}"
        if outcome.plan_verdict != "none":
            ending = f"{status}, image {outcome.image_verdict}, plan {outcome.plan_verdict}"
        logger.log(level, "%s: %s. %s", name, ending, outcome.message, extra=progress)
        return outcome

    def _replace(self, job: Job, folder: Path, write: Callable[[Any, Path], CaseRecord]) -> CaseRecord:
        # An outdated result must not stay in place, not even if its successor fails.
        is_outdated = job.replaces and (folder / self.record_type.FILE).is_file()
        retired, loaded = retire(folder) if is_outdated else None, job.loading.result()
        with atomic_folder(folder) as partial:
            record = replace(write(loaded, partial), **job.identity, files=self._files(partial))
            record = replace(record, seal=self._seal(partial, record.content()))
            record.write(partial)
        # A folder in which someone has added or edited a file is never deleted.
        earlier = read_json(retired / self.record_type.FILE) if retired and self.overwrite else {}
        if retired and earlier.get("seal") and earlier["seal"] == self._seal(retired, earlier):
            shutil.rmtree(retired)
        elif retired:
            logger.info("%s: the earlier result is kept in %s.", job.case.name, retired)
        return record


def retire(folder: Path) -> Path:
    """Move an outdated result to `.replaced/` beside it."""
    (folder.parent / REPLACED).mkdir(exist_ok=True)
    places = (folder.parent / REPLACED / f"{folder.name}-{number}" for number in count(1))
    return folder.rename(next(place for place in places if not place.exists()))
