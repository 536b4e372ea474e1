"""What a conversion writes for each case."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk

from cbct2ct.checks.images import OTHER_MASK_METHOD
from cbct2ct.checks.inputs import NO_DICOM
from cbct2ct.checks.registration import CT_NOT_USED
from cbct2ct.checks.verdicts import Verdicts, without_explained_alignment
from cbct2ct.core.findings import Check
from cbct2ct.core.grids import AnyImage, matrix_of, moved, to_axial, transform_of
from cbct2ct.core.process import timed
from cbct2ct.dose.carry import treated_targets
from cbct2ct.errors import InputError
from cbct2ct.io.atomic import write_text
from cbct2ct.io.dicom.estimate_writer import write_dose, write_registration
from cbct2ct.io.dicom.structure_writer import write_structure_set
from cbct2ct.io.dicom.writer import series_checks, write_ct_series
from cbct2ct.io.images import write_image
from cbct2ct.io.site import read_site
from cbct2ct.outlines import AUTO, NETWORK, resolve_method
from cbct2ct.report.conversion import conversion_page, refusal_page
from cbct2ct.report.pages import Patient
from cbct2ct.store import bundles
from cbct2ct.store.records import digest
from cbct2ct.store.results import (
    CURVES_FILE,
    DOSE_DICOM_FILE,
    ESTIMATE_FILE,
    ON_CT_FILE,
    REFUSED_FOLDER,
    REG_FILE,
    REPORT_FILE,
    SCT_FILE,
    SEEN_DIGITS,
    SERIES_FOLDER,
    STRUCTURES_FILE,
    ConversionResult,
    Outcome,
)
from cbct2ct.store.runs import TrainingRecord
from cbct2ct.transforms.keys import to_image, view_of

_IMAGES = {
    "source": "source.nii.gz",
    "doubt": "doubt.nii.gz",
    "spread": "spread.nii.gz",
    "dose_estimate": ESTIMATE_FILE,
}


class ResultWriter:
    """Writes a case's images, DICOM and report. It first makes sure that the weights belong to these settings.

    An image that fails gets no DICOM without `insist`, and another patient's CT gets none even then.
    """

    def __init__(
        self,
        *,
        bundle_root: Path | str,
        other_runs: Sequence[Path | str] | None,
        site: Path | str | None,
        insist: bool,
        mask_method: str,
        **trained_with: Any,
    ) -> None:
        if not isinstance(other_runs, list | tuple):
            raise InputError("""Name the runs to average with as a list: `--other_runs '["RUN2","RUN3"]'`.""")
        if not isinstance(insist, bool):
            raise InputError(f"The setting insist takes True or False, not {insist!r}.")
        roots, self.checks = [Path(str(root)) for root in (bundle_root, *other_runs)], list[Check]()
        hashes, self.weights_saw = [bundles.weights_sha256(root) for root in roots], list[str]()
        configs = [bundles.read_config(root, "inference") for root in roots]
        wanted = trained_with | {"network_transforms": configs[0].get("network_transforms")}
        remedy = "Weights work only with the settings that they were trained with, and averaged runs must share them."
        for root, config in zip(roots, configs, strict=True):
            bundles.check_same_settings(config, wanted, ids=wanted, owner=f"The bundle {root.name}", remedy=remedy)
            record = TrainingRecord.find(root)
            # A run keeps `auto` only if its data had TotalSegmentator's masks.
            if record or config["mask_method"] != AUTO:
                methods = (config["mask_method"], resolve_method(mask_method))
                trained, used = (NETWORK if method == AUTO else method for method in methods)
                self.checks += [OTHER_MASK_METHOD(trained, used)] * (trained != used)
            if record:
                self.checks += record.checks()
                self.weights_saw = sorted({*self.weights_saw, *(one[:SEEN_DIGITS] for one in record.seen_scans)})
        self.name = bundles.read_metadata(roots[0])["cbct2ct"]["bundle"]
        self.insist, self.site = insist, read_site(site)
        self.runs, self.weights_sha256 = len(roots), hashes[0] if len(roots) == 1 else digest(hashes)
        self.settings = {"weights": hashes, "site": asdict(self.site), "insist": insist, "checks": self.checks}

    def checks_of(self, data: Mapping[str, Any]) -> list[Check]:
        """All that is known of a case at the end of the chain, its weights included."""
        unused = [CT_NOT_USED()] if data["case"].ct and "planning" not in data else []
        return without_explained_alignment(list(dict.fromkeys([*self.checks, *data["checks"], *unused])))

    @timed("Writing the results")
    def __call__(self, data: Mapping[str, Any], folder: Path) -> ConversionResult:
        sct, day = to_image(data["pred"], rounded=True), data.get("day")
        result, images = self._result(data, sct), {key: to_image(data[key]) for key in _IMAGES.keys() & data.keys()}
        with ThreadPoolExecutor(1) as beside:
            page = beside.submit(self._page, result, data, sct, images)
            write_image(sct, folder / SCT_FILE)
            for key, image in images.items():
                write_image(image, folder / _IMAGES[key])
            if day:
                write_image(day.on_ct_gy, folder / ON_CT_FILE)
                curves = [[one.planned.packed(), one.today.packed()] for one in day.judgement.changes]
                np.save(folder / CURVES_FILE, np.array(curves))
            if result.density_table:
                self._write_dicom(result, data, sct, images.get("dose_estimate"), folder)
        write_text(folder / REPORT_FILE, page.result())
        return result

    def _page(
        self, result: ConversionResult, data: Mapping[str, Any], sct: sitk.Image, images: Mapping[str, sitk.Image]
    ) -> str:
        cbct: AnyImage = view_of(data["cbct"])
        case, shown = data["case"], dict[str, Any]()
        if planning := data.get("planning"):
            to_ct, to_sct = matrix_of(planning.rigid), np.eye(4)
            if result.frame == "ct":
                cbct, to_sct = moved(cbct, to_ct), to_ct
            shown = {"ct": planning.ct, "ct_to_sct": to_sct @ np.linalg.inv(to_ct)}
            if day := data.get("day"):
                to_plan = transform_of(matrix_of(day.to_plan) @ np.linalg.inv(to_sct))
                shown["treated_contours"] = treated_targets(
                    data["motion"], to_axial(sct), to_plan, planning.ct.GetSpacing()[2]
                )
                shown["doses"] = images["dose_estimate"], data["treatment"].planned_gy
                shown["judgement"] = day.judgement
        patient = Patient.of(case.cbct.series or (case.ct and case.ct.series), show_names=self.site.show_names)
        shown |= {"doubt": images["doubt"], "contours": data.get("contours", ())}
        return conversion_page(result, patient=patient, sct=sct, cbct=cbct, **shown)

    def _write_dicom(
        self, result: ConversionResult, data: Mapping[str, Any], sct: sitk.Image, dose: sitk.Image | None, folder: Path
    ) -> None:
        case, planning = data["case"], data.get("planning")
        about: dict[str, Any] = {"weights_sha256": self.weights_sha256, "site": self.site, "used": result.used}
        about |= {"checks": result.verdicts.image.checks, "ct": (ct := planning and case.ct.series)}
        frame_of = case.ct if result.frame == "ct" else None
        series = write_ct_series(sct, folder / SERIES_FOLDER, source=case.cbct, frame_of=frame_of, **about)
        if "contours" in data:
            write_structure_set(data["contours"], series, folder / STRUCTURES_FILE)
        if planning and ct and ct.frame_uid and ct.frame_uid != result.frame_uid:
            write_registration(matrix_of(planning.rigid), folder / REG_FILE, sct=series, ct=ct)
        if dose is not None:
            meaning = f"all fractions as on {case.cbct.series.date or 'this day'}"
            write_dose(
                dose,
                folder / DOSE_DICOM_FILE,
                like=series.inherited,
                plans=result.used["plan"],
                meaning=meaning,
            )

    def _result(self, data: Mapping[str, Any], sct: sitk.Image) -> ConversionResult:
        """It has a `density_table` if DICOM is to be written."""
        case, checks, facts = data["case"], self.checks_of(data), dict(data["facts"])
        in_frame = case.ct if facts.get("frame") == "ct" else case.cbct
        if not case.cbct.series:
            facts |= {"input": str(case.cbct.path.resolve()), "contours": None}
        elif Verdicts.of(checks).image.verdict != "fail" or (self.insist and case.verdict != "fail"):
            checks += dict.fromkeys(series_checks(sct, case.cbct.series, in_frame.series))
            facts["density_table"] = self.site.density_table()
        else:
            checks.append(NO_DICOM("" if case.verdict == "fail" else " --insist writes it anyway."))
            facts["contours"] = None
        facts |= {"bundle": self.name, "runs": self.runs, "weights_sha256": self.weights_sha256}
        facts |= {"simulated": case.simulated, "planning_ct_used": "planning" in data, "frame_uid": in_frame.frame_uid}
        facts |= {"inputs": case.reasons_for_inputs(), "used": case.sources(), "weights_saw": self.weights_saw or None}
        return ConversionResult(case=case.name, checks=checks, **facts)


def keep_refusal(outcome: Outcome) -> None:
    """Give a case that was refused its record and report, apart from the results. Any other outcome removes them."""
    folder = outcome.folder.parent / REFUSED_FOLDER / outcome.case
    if isinstance(outcome.error, InputError):
        outcome.record.write(folder)
        write_text(folder / REPORT_FILE, refusal_page(outcome.record))
    elif folder.is_dir():
        for name in (ConversionResult.FILE, REPORT_FILE):
            (folder / name).unlink(missing_ok=True)
        with suppress(OSError):  # It holds someone's own files, or other cases.
            folder.rmdir()
            folder.parent.rmdir()
