"""The daily job on `pelvis_a` as a command, beside the cervical paper's network alone: the median of three rounds.

    CBCT2CT_DATA=FOLDER python benchmarks/daily.py [ROUNDS]

The CBCT is simulated. The plan has two modulated arcs, the planning CT's own structures, and a dose grid of 2.5 mm.
A further fraction is what each one after the first adds to a command that converts three.
"""

import shutil
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import pydicom

from cbct2ct.dose.engine.pencil_beam import calculate_doses
from cbct2ct.dose.estimate.densities import density_grid, planned_density
from cbct2ct.io.dicom.plan import read_plan
from cbct2ct.io.dicom.series import Kind
from cbct2ct.io.files import File
from cbct2ct.io.images import Scan, read_image
from cbct2ct.io.manifest import write_csv
from cbct2ct.planning_ct.patient import patient_alone
from common import cost_of, data_folder
from node import PERSON, pelvis, rt, scan_of
from speed_peers import paper_network

FRACTIONS = 3


def use_arcs(folder: Path) -> None:
    """Give the plan in `folder` two arcs in place of its fields, and our engine's dose of them."""
    plan, old_dose = (pydicom.dcmread(folder / f"{name}.dcm") for name in ("RTPLAN", "RTDOSE"))
    isocentre = [*map(float, plan.BeamSequence[0].ControlPointSequence[0].IsocenterPosition)]
    gantry_deg = np.linspace(181, 539, 178)
    leaves = [(mm - 25, mm + 25) for mm in 15 * np.sin(np.radians(gantry_deg) * 5)]
    shared = {"isocentre": isocentre, "leaves": leaves, "direction": "CW"}
    arcs = rt.plan([rt.beam(gantry_deg, first={"BeamLimitingDeviceAngle": n}, **shared) for n in (30, 330)], units=200)
    plan.BeamSequence, plan.FractionGroupSequence = arcs.BeamSequence, arcs.FractionGroupSequence
    plan.FractionGroupSequence[0].NumberOfFractionsPlanned = 25
    beams = read_plan(File(str(rt.saved(plan, folder / "RTPLAN.dcm")), 0)).beams
    ct = patient_alone(read_image(Scan.of_series(scan_of(folder, Kind.CT))))
    grid = rt.dose_image(lambda *_: 0, size=(160, 108, 70), spacing=(2.5, 2.5, 2.5), centre=isocentre)
    (gy,) = calculate_doses(beams, [planned_density(ct, [], density_grid(ct, []))], grid)
    dose = rt.dose(gy, name=f"{folder.name} rd", plan=f"{folder.name} rp")
    dose.update({keyword: old_dose.get(keyword) for keyword in (*PERSON, "FrameOfReferenceUID")})
    rt.saved(dose, folder / "RTDOSE.dcm")


def write_inputs(work: Path) -> None:
    """For each command, a source with one fraction and one with several."""
    pelvis(work, FRACTIONS)
    use_arcs(export := work / "pelvis_a_planning")
    planning_ct = shutil.copytree(export, work / "ct", ignore=shutil.ignore_patterns("fx*", "RTPLAN.*", "RTDOSE.*"))
    (work / "pair").mkdir()
    cbct = shutil.copy(data_folder() / "cases" / "pelvis_a" / "cbct.nii.gz", work / "pair")
    for count in 1, FRACTIONS:
        later = [f"fx{number:03d}" for number in range(count, FRACTIONS)]
        shutil.copytree(export, work / f"dose{count}", ignore=shutil.ignore_patterns(*later))
        days = [str(shutil.copy(cbct, work / f"day{number}.nii.gz")) for number in range(count)]
        rows = [{"case": f"c{number}", "cbct": day, "ct": str(planning_ct)} for number, day in enumerate(days)]
        write_csv(work / f"convert{count}" / "manifest.csv", rows)


def main(work: Path, rounds: int) -> None:
    write_inputs(work)
    seconds, peaks_gb, peer_s = defaultdict(list), {}, []
    for _ in range(rounds):
        for command in "convert", "dose":
            peer_s.append(paper_network(work, work))
            costs = []
            for count in 1, FRACTIONS:
                costs.append(cost_of("-m", "cbct2ct", command, f"{command}{count}", "--out", "out", folder=work))
                shutil.rmtree(work / "out")
            further = (costs[1].seconds - costs[0].seconds) / (FRACTIONS - 1)
            for name, own_s, cost in zip(("first", "further"), (costs[0].seconds, further), costs, strict=True):
                seconds[command, name].append(own_s)
                peaks_gb[command, name] = max(peaks_gb.get((command, name), 0), cost.peak_mb / 1000)
    print(f"The paper's network: {statistics.median(peer_s):.0f} s ({min(peer_s):.0f} to {max(peer_s):.0f})")
    for (command, name), every in seconds.items():
        own_s, ratio = statistics.median(every), statistics.median(peer_s) / statistics.median(every)
        spread = f"{min(every):.1f} to {max(every):.1f}"
        print(f"{command}, {name} fraction: {own_s:.1f} s ({spread}), {ratio:.1f}x, {peaks_gb[command, name]:.1f} GB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary), int(sys.argv[1]) if sys.argv[1:] else 3)
