"""A batch of cases, each with an output folder that appears whole or not at all."""

import logging
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from cbct2ct import __version__
from cbct2ct.errors import Cbct2ctError, InputError, user_error
from cbct2ct.io.atomic import atomic_folder, is_taken, write_json
from cbct2ct.io.cases import Case
from cbct2ct.io.external import external_beside
from cbct2ct.io.files import content_hashes
from cbct2ct.io.outcomes import SUMMARY, SUMMARY_COLUMNS, Outcome
from cbct2ct.io.ranks import rank_and_world_size
from cbct2ct.io.records import check_format_version, digest, read_json
from cbct2ct.io.rt_files import any_files_at
from cbct2ct.io.scan import Scan
from cbct2ct.io.tables import write_csv

FORMAT_VERSION = 1
REPLACED = ".replaced"

logger = logging.getLogger(__name__)


@dataclass
class Job:
    """A case on its way through the batch."""

    case: Case
    identity: Mapping[str, Any] = field(default_factory=dict)
    replaces: bool = False
    finished_record: Mapping[str, Any] | None = None
    loading: Future = field(default_factory=Future)


class Batch:
    """Skips cases whose input and `settings` are unchanged, and redoes the others.

    An outdated result moves to `.replaced/`. With `overwrite`, every case is redone and its old result deleted.
    """

    def __init__(
        self,
        cases: Sequence[Case],
        out: Path,
        *,
        record_name: str,
        settings: Any,
        uses_ct: bool,
        uses_external: bool,
        overwrite: bool = False,
    ) -> None:
        self.cases, self.out, self.record_name = cases, out.resolve(), record_name
        self.settings, self.uses_ct, self.overwrite = settings, uses_ct, overwrite
        self.uses_external = uses_external
        rank, world_size = rank_and_world_size()
        self.own_indices = range(rank, len(cases), world_size)
        self.outcomes: list[Outcome] = []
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
            if (folder / self.record_name).is_file():
                check_format_version(read_json(folder / self.record_name), FORMAT_VERSION, folder / self.record_name)
            elif is_taken(folder):
                raise InputError(
                    f"{folder} holds something that this job did not write. Move it, or choose another output folder."
                )
        summary = self.out / SUMMARY
        if summary.is_file() and ",".join(SUMMARY_COLUMNS).encode() not in summary.read_bytes()[:100]:
            raise InputError(f"{summary} was not written by cbct2ct. Move it, or choose another output folder.")

    def jobs(self, load: Callable[[int], Any]) -> Iterator[Job]:
        """This rank's cases. `load(index)` runs one case ahead, in a thread."""
        logger.debug("", extra={"progress": (0, len(self.own_indices))})
        with ThreadPoolExecutor(1) as loader:
            previous = None
            for index in self.own_indices:
                job = Job(self.cases[index])
                job.loading = loader.submit(self._load, job, load, index)
                if previous:
                    yield previous
                previous = job
            if previous:
                yield previous

    def _load(self, job: Job, load: Callable[[int], Any], index: int) -> Any:
        case, folder = job.case, self.out / job.case.name
        record = read_json(folder / self.record_name) if (folder / self.record_name).is_file() else {}
        source = digest(case.cbct.series.id if case.cbct.series else case.cbct.path.resolve())
        same_source = record.get("source_id", source) == source
        # A scan that is merely out of reach leaves its result alone.
        job.replaces = same_source and case.cbct.path.exists()
        if case.problem:
            raise InputError(case.problem)
        scans = {"cbct": case.cbct, "mask": case.mask, "ct": case.ct if self.uses_ct else None}
        scans["transform"] = Scan(case.transform) if case.transform and self.uses_ct else None
        hashes = {role: scan.content_hash() for role, scan in scans.items() if scan}
        if self.uses_external and not case.mask:
            hashes["mask"] = digest([contour.tolist() for contour in external_beside(case.cbct).structure.contours_mm])
        given = [file for modality, path in case.rt_given for file in any_files_at(path, modality)]
        if rt := [file for _, file in case.rt_found] + given:
            hashes["rt"] = digest(sorted(content_hashes(rt, name="A structure set, plan or dose")))
        if not (same_source or self.overwrite or record.get("sha256", {}).get("cbct") == hashes["cbct"]):
            raise InputError(
                f"{folder} holds the result of another scan of this name. Choose another output folder, "
                "or use --overwrite."
            )
        pairing = (
            [case.aligned, case.cbct_to_ct, case.registrations, case.accept, case.mismatch] if self.uses_ct else None
        )
        fingerprint = digest([__version__, self.settings, hashes, pairing, case.simulated])
        job.replaces, job.identity = True, {"source_id": source, "sha256": hashes, "fingerprint": fingerprint}
        unchanged = record.get("fingerprint") == fingerprint and record["files"] == self._sizes(folder, record["files"])
        if unchanged and not self.overwrite:
            job.finished_record = record
            return None
        return load(index)

    def _files(self, folder: Path) -> dict[str, int]:
        names = {path.relative_to(folder).as_posix() for path in folder.rglob("*")}
        return self._sizes(folder, sorted(names - {self.record_name}))

    @staticmethod
    def _sizes(folder: Path, names: Sequence[str]) -> dict[str, int]:
        return {name: (folder / name).stat().st_size for name in names if (folder / name).is_file()}

    def finish(self, job: Job, write: Callable[[Any, Path], Mapping[str, Any]]) -> None:
        """Call `write(loaded, folder)`, which returns the case's record. A failure is noted, not raised."""
        name, folder, started = job.case.name, self.out / job.case.name, time.perf_counter()
        try:
            job.loading.exception()  # Waits.
            if job.finished_record:
                outcome = Outcome(name, "skipped", folder, record=job.finished_record)
            else:
                # An outdated result must not stay in place, not even if its successor fails.
                retired = self._retire(folder) if job.replaces else None
                record = self._write(job, folder, write)
                # A folder in which someone has added or edited a file is never deleted.
                if (
                    retired
                    and self.overwrite
                    and read_json(retired / self.record_name)["files"] == self._files(retired)
                ):
                    shutil.rmtree(retired)
                elif retired:
                    logger.info("%s: the earlier result is kept in %s.", name, retired)
                outcome = Outcome(name, "done", folder, time.perf_counter() - started, record=record)
        except Exception as error:
            logger.debug("%s failed", name, exc_info=True)
            outcome = Outcome(name, "failed", folder, time.perf_counter() - started, _explain(error))
        job.loading = Future()  # Frees the volumes.
        self.outcomes.append(outcome)
        progress = {"progress": (len(self.outcomes), len(self.own_indices))}
        lone_failure = outcome.error and len(self.cases) == 1  # `raise_failures` will say it.
        logger.log(
            logging.DEBUG if lone_failure else logging.INFO,
            "%s: %s. %s",
            name,
            outcome.status if outcome.error else f"{outcome.status}, {outcome.verdict}",
            outcome.message,
            extra=progress,
        )

    def _write(self, job: Job, folder: Path, write: Callable[[Any, Path], Mapping[str, Any]]) -> dict[str, Any]:
        loaded = job.loading.result()
        with atomic_folder(folder) as partial:
            record = {"format_version": FORMAT_VERSION, "case": job.case.name, "software_version": __version__}
            record |= write(loaded, partial)
            record |= {**job.identity, "files": self._files(partial)}
            write_json(partial / self.record_name, record)
        return record

    def _retire(self, folder: Path) -> Path | None:
        if not (folder / self.record_name).is_file():
            return None
        (self.out / REPLACED).mkdir(exist_ok=True)
        places = (self.out / REPLACED / f"{folder.name}-{number}" for number in count(1))
        return folder.rename(next(place for place in places if not place.exists()))

    def write_summary(self, outcomes: Sequence[Outcome]) -> None:
        write_csv(self.out / SUMMARY, [outcome.row() for outcome in outcomes])


def _explain(error: BaseException) -> Cbct2ctError:
    """A fresh error, since the original's traceback would keep the case's volumes in memory."""
    if known := user_error(error):
        return type(known)(str(known))
    while error.__cause__:
        error = error.__cause__
    return Cbct2ctError(f"Unexpected {type(error).__name__}: {error}. Please report this as a bug.")
