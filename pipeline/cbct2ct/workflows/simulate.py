"""Training pairs from CTs alone, or from generated patients."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import SimpleITK as sitk

from cbct2ct.cases.find import find_cts
from cbct2ct.core.findings import Check, Checked
from cbct2ct.core.grids import as_whole_numbers
from cbct2ct.core.process import job, several
from cbct2ct.errors import Cbct2ctError, InputError
from cbct2ct.io.atomic import atomic_folder, is_taken
from cbct2ct.io.images import read_image, write_image
from cbct2ct.io.manifest import write_csv
from cbct2ct.simulation.pairs import simulate_pair
from cbct2ct.simulation.phantoms import SITES, generate_patient
from cbct2ct.store.records import digest

# Ranges of severity. Patients are dealt in turn to the scanners that are asked for.
SCANNERS = {"any": (0.1, 1.0), "mild": (0.1, 0.35), "harsh": (0.65, 1.0)}

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Simulation(Checked):
    """The manifest of the simulated `cases`, the cause for each CT that `failed`, and the checks of the CTs' files."""

    manifest: Path
    cases: int
    failed: Mapping[str, str]
    checks: Sequence[Check]

    def raise_failures(self) -> None:
        """Raise an error if any CT gave no pairs."""
        if self.failed:
            raise Cbct2ctError(f"These CTs gave no pairs: {', '.join(self.failed)}.")


@job("simulate")
def simulate(
    source: Path | str | None = None,
    *,
    out: Path | str,
    phantom: str | None = None,
    patients: int = 10,
    pairs: int = 2,
    scanners: Sequence[str] = ("any",),
    length_mm: float = 150.0,
    seed: int = 0,
) -> Simulation:
    """Make training pairs from CTs alone, with a randomised model of a CBCT scanner.

    Args:
        source: a CT or a folder of CTs; or else a `phantom`, `pelvis` or `head`, of which `patients` are generated.
        out: a new folder for the pairs and their manifest.
        pairs, length_mm: how many CBCTs each CT gives, and their length.
        scanners: `any`, `mild` or `harsh`, to which the patients are dealt in turn.
        seed: the same one gives the same files.

    Example:
        >>> cbct2ct.simulate(out="simulated", phantom="head", patients=1, pairs=2, length_mm=12).cases
        2
    """
    out, scanners = Path(out), several(scanners)
    if (source is None) == (phantom is None) or phantom not in (None, *SITES):
        raise InputError(f"Give either a CT or a folder of CTs, or --phantom {' or '.join(SITES)}.")
    if min(patients, pairs) < 1 or length_mm < 10 or not scanners or set(scanners) - SCANNERS.keys():
        raise InputError(
            "--patients and --pairs must be 1 or more, --length-mm 10 or more, and --scanner one of: "
            f"{', '.join(SCANNERS)}."
        )
    if is_taken(out):
        raise InputError(f"{out} is not empty. Choose a new folder.")
    cases = [] if source is None else find_cts(Path(source))
    cts: dict[str, Callable[[], sitk.Image]] = {case.name: partial(read_image, case.cbct) for case in cases}
    if phantom:
        names = (f"{phantom}_{seed}_{number:03d}" for number in range(1, patients + 1))
        cts = {name: partial(generate_patient, str(phantom), _seed(name)) for name in names}
    rows, failed = [], {}
    with atomic_folder(out) as folder:
        for number, (patient, load) in enumerate(cts.items()):
            try:
                scanner = scanners[number % len(scanners)]
                rows += list(_write_pairs(load(), folder, patient, scanner, pairs, length_mm, seed))
            except InputError as error:
                failed[patient] = str(error)
            ending = f"failed. {failed[patient]}" if patient in failed else "done."
            logger.info("%s: %s", patient, ending, extra={"progress": (number + 1, len(cts))})
        if not rows:
            causes = " ".join(f"{name}: {why}" for name, why in list(failed.items())[:3])
            raise InputError(f"No CT gave a pair. {causes}")
        write_csv(folder / "manifest.csv", rows)
    return Simulation(out / "manifest.csv", len(rows), failed, [check for case in cases for check in case.checks])


def _seed(*parts: object) -> int:
    return int(digest(parts)[:15], 16)


def _write_pairs(
    ct: sitk.Image, folder: Path, patient: str, scanner: str, pairs: int, length_mm: float, seed: int
) -> Iterator[dict[str, str]]:
    def write(number: int) -> dict[str, str]:
        case = f"{patient}_sim{number:02d}"
        pair = simulate_pair(
            ct, _seed(seed, case), length_mm=length_mm, severity=SCANNERS[scanner], vary_anatomy=True, restless=True
        )
        files = {"cbct": f"{case}/cbct.nii.gz", "ct": f"{case}/ct.nii.gz"}
        for name, image in zip(files.values(), (pair.cbct, pair.ct), strict=True):
            write_image(as_whole_numbers(image), folder / name)
        about = {"patient": patient, "scanner": f"simulated {scanner}", "aligned": "yes", "simulated": "yes"}
        return {"case": case} | files | about

    with ThreadPoolExecutor(2) as pool:  # One pair compresses while the next is computed.
        yield from pool.map(write, range(1, pairs + 1))
