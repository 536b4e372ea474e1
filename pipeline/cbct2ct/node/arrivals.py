"""What a patient's folder of received files shows of how they arrived. Its names say it all, so a crash loses none.

<series>/<key>.dcm                  an object, by the digest of its UID
<series>/<key>-again-<digest>.dcm   the same, with another approval
<series>/<key>-other-<digest>.dcm   other content under that UID
<series>/.refused-<key>             an object that did not get in; in `.refused/` if it is no slice
<series>/.contested-<patient>       that patient was sent this series too, and has it in `.set-aside/`
.own/                               our results that came back without our labels

`course` passes over the names that start with a dot.
"""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from cbct2ct.checks import node as rules
from cbct2ct.core.findings import Check
from cbct2ct.io.files import short_digest
from cbct2ct.store.node import NODE_FOLDER, RECEIVED

OTHER, AGAIN, REFUSED, CONTESTED = "-other-", "-again-", ".refused-", ".contested-"
ASIDE, OWN, UNPLACED, REG_FOLDER = ".set-aside", ".own", ".refused", "reg"
INDEX = Path(NODE_FOLDER, "uids")  # A file for each key, with the folder that first got it.
KEY_DIGITS = 24


def _entries(folder: Path) -> list[os.DirEntry]:
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
        return sorted(entries, key=lambda entry: entry.name)
    return []


def last_arrival(patient: Path) -> float:
    """When the files in a patient's folder last changed."""
    return max((series.stat().st_mtime for series in _entries(patient)), default=0.0)


def files_id(patient: Path) -> str:
    """A digest of a patient's files, which any arrival or deletion changes."""
    series = _entries(patient)
    names = [one.name for folder in series for one in _entries(Path(folder))]
    # These marks depend on other patients' folders too.
    marks = marks_in(patient) if any(OTHER in name or name.startswith(CONTESTED) for name in names) else ()
    times = (str(folder.stat().st_mtime_ns) for folder in series)
    return short_digest(*times, *names, *(mark.check.message for mark in marks), length=32)


@dataclass(frozen=True)
class Mark:
    """A check of the files that arrived in a series' folder. It concerns the objects with these `keys`, or all."""

    check: Check
    folder: Path
    keys: frozenset[str] | None = None

    @property
    def is_lack(self) -> bool:
        """Whether it is of objects that should come again."""
        return self.check.name == rules.REFUSED_OBJECTS.name

    def concerns(self, file: Path) -> bool:
        """Whether a case that uses this file should know."""
        return file.parent == self.folder and (self.keys is None or file.name[:KEY_DIGITS] in self.keys)


def marks_in(patient: Path) -> Iterator[Mark]:
    """What was seen of a patient's objects as they arrived. A conflict ends when either side is deleted."""
    for folder in map(Path, _entries(patient)):
        names = [one.name for one in _entries(folder)]
        copies = Counter(name[:KEY_DIGITS] for name in names)
        others = [one for one in names if OTHER in one and (copies[one[:KEY_DIGITS]] > 1 or _has_first(patient, one))]
        if folder.name == ASIDE and names:
            yield Mark(rules.SET_ASIDE(len(names), Path(RECEIVED, patient.name, ASIDE).as_posix()), folder)
        elif others:
            check = rules.OTHER_CONTENT(len(others), Path(RECEIVED, patient.name, folder.name, others[0]).as_posix())
            yield Mark(check, folder, frozenset(name[:KEY_DIGITS] for name in others))
        rivals = [name.removeprefix(CONTESTED) for name in names if name.startswith(CONTESTED)]
        if any(_entries(patient.with_name(rival) / ASIDE) for rival in rivals):
            yield Mark(rules.CONTESTED_SERIES(), folder)
        if refused := sum(name.startswith(REFUSED) for name in names):
            yield Mark(rules.REFUSED_OBJECTS(refused), folder)


def _has_first(patient: Path, name: str) -> bool:
    """Whether the first object of this file's UID is still there, in whichever folder."""
    with suppress(FileNotFoundError):
        place = (patient.parents[1] / INDEX / (key := name[:KEY_DIGITS])).read_text()
        return (patient.parent / place / f"{key}.dcm").exists()
    return False
