"""Generated prostate patients against their known doses, and the cost of a further fraction. All is simulated.

python benchmarks/course.py {seeds,unchanged,thinning,cost} OUT [--seed N] [--pixel-mm MM]
"""

import argparse
import json
import shutil
import statistics
import sys
from pathlib import Path

import numpy as np

import cbct2ct
from common import cost_of

sys.path.append(str(Path(__file__).parents[1] / "tests"))  # Their patient is made without the product's dose code.
import rt_files as rt
from treated_course import BALLS, FRACTIONS, UNITS, Anatomy, TreatedPatient, record

KEYS, LOSS_MM, REPLAN_AFTER = ("dmean_gy", "d95_gy", "d2_gy"), 10, 15


def seeds(patient: TreatedPatient, out: Path) -> None:
    for number, shift_mm in enumerate([(0, 0, 8), (0, 8, 0), (3, -5, -5.5)]):
        moved = Anatomy(patient, shift_mm=shift_mm)
        patient.treat(2 * number + 1, moved, couch_mm=moved.shift_mm)
        patient.treat(2 * number + 2, moved)
    for day, outcome in enumerate(cbct2ct.convert(patient.folder, out=out, dose=True)):
        dose, matched = outcome.record.dose, "bones" if day % 2 else "seeds"
        print(f"Matched on the {matched}: shift {dose['targets'][0]['from_bones_mm']} mm, plan {outcome.plan_verdict}")
        for one in dose["structures"][:2]:
            known_gy = FRACTIONS * patient.known(one["name"], slice(day, day + 1))["d95_gy"]
            planned_gy, today_gy = one["planned"]["d95_gy"], one["today"]["d95_gy"]
            print(f"  {one['name']} D95: planned {planned_gy:.2f}, estimated {today_gy:.2f}, known {known_gy:.2f} Gy")


def unchanged(patient: TreatedPatient, out: Path) -> None:
    for number in range(1, 6):
        patient.treat(number, Anatomy(patient))
        (found,) = cbct2ct.course(patient.folder, out=out)
        errors = {
            one["name"]: [100 * (one["delivered"][key] * FRACTIONS / number / one["planned"][key] - 1) for key in KEYS]
            for one in found.record.structures
        }
        print_errors(f"{number} fraction(s), against their share of the plan; advice: {found.record.action}", errors)


def treat_thinning(patient: TreatedPatient, numbers: range) -> None:
    for number in numbers:
        anatomy = Anatomy(patient, LOSS_MM * number / FRACTIONS, np.random.default_rng(number).normal(0, 1.5, 3))
        if number == REPLAN_AFTER + 1:
            thinner = Anatomy(patient, anatomy.loss_mm)
            patient.plan(" 2", thinner, FRACTIONS - REPLAN_AFTER, date="20240328", offset_mm=(20, -35, 310))
        patient.treat(number, anatomy, couch_mm=anatomy.shift_mm)
        rt.saved(
            record(number, f"rp{patient.current}", units=[patient.scale * UNITS / FRACTIONS] * 4),
            patient.folder / "records" / str(number),
        )


def thinning(patient: TreatedPatient, out: Path) -> None:
    treat_thinning(patient, range(1, FRACTIONS + 1))
    (found,) = cbct2ct.course(patient.folder, out=out)
    for title, column in ("The accumulated dose", "delivered"), ("For scale, the planned dose", "planned"):
        errors = {
            one["name"]: [100 * (one[column][key] / patient.known(one["name"])[key] - 1) for key in KEYS]
            for one in found.record.structures
        }
        print_errors(f"{title}, against the known one", errors)
    print(found.record.advice, *found.reasons, sep="\n")


def cost(patient: TreatedPatient, out: Path) -> None:
    """Each run starts from the output folder as it was the day before."""
    for earlier, number in (range(1, 2), 2), (range(3, FRACTIONS), FRACTIONS):
        treat_thinning(patient, earlier)
        cbct2ct.course(patient.folder, out=out)
        shutil.copytree(out, before := out.with_name(f"before {number}"))
        treat_thinning(patient, range(number, number + 1))
        costs = []
        for _ in range(3):
            shutil.rmtree(out)
            shutil.copytree(before, out)
            costs.append(cost_of("-m", "cbct2ct", "course", patient.folder, "--out", out, "--json"))
            assert len(json.loads(costs[-1].output)[0]["fractions"]) == number
        seconds, peaks_mb = [round(one.seconds, 1) for one in costs], [round(one.peak_mb) for one in costs]
        print(
            f"Fraction {number}: {statistics.median(seconds)} s {seconds}, {statistics.median(peaks_mb)} MB {peaks_mb}"
        )


def print_errors(title: str, errors: dict[str, list[float]]) -> None:
    print(f"{title} (mean, D95, D2; in % of each)")
    print("  " + "; ".join(f"{name} " + " ".join(f"{one:+.2f}" for one in errors[name]) for name in BALLS))


if __name__ == "__main__":
    parser, jobs = argparse.ArgumentParser(description=__doc__), (seeds, unchanged, thinning, cost)
    parser.add_argument("job", choices=[job.__name__ for job in jobs])
    parser.add_argument("out", type=Path)
    parser.add_argument("--seed", type=int, default=7)
    parser.add_argument("--pixel-mm", type=float, default=1.3)
    given = parser.parse_args()
    made = TreatedPatient(given.out / "export", seed=given.seed, pixel_mm=given.pixel_mm, dose_mm=2.5)
    next(job for job in jobs if job.__name__ == given.job)(made, given.out / "results")
