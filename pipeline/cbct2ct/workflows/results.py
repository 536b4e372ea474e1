"""What `convert` writes for each case."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

import SimpleITK as sitk

from cbct2ct.errors import InputError
from cbct2ct.io import bundle as bundles
from cbct2ct.io.atomic import write_text
from cbct2ct.io.images import write_image
from cbct2ct.io.records import digest, read_json
from cbct2ct.io.rounding import as_whole_numbers
from cbct2ct.io.site import read_site
from cbct2ct.report.conversion import conversion_page
from cbct2ct.verdicts import Check, findings

_FRAMES = {"cbct": "The CBCT's", "ct": "The planning CT's, by the fit of the bones, which hides set-up error"}


def _doubts_about(root: Path, config: Mapping[str, Any]) -> Iterator[str]:
    if (trained := bundles.read_config(root, "inference")["mask_method"]) not in ("auto", config["mask_method"]):
        yield f"These weights were trained with body masks by {trained}, not by {config['mask_method']}."
    if (root / bundles.TRAINING_RECORD).is_file():
        record = read_json(root / bundles.TRAINING_RECORD)
        if not record["finished"]:
            yield "These weights come from a training run that has not finished."
        if not record["best"]:
            yield "These weights were never validated. Train with a validation case, and the time to score it."
        elif record["best"]["mae_hu"] >= record["best"]["cbct_mae_hu"]:
            yield "On their validation cases, these weights were no better than the raw CBCT."


class ResultWriter:
    """What a bundle's config names to write each case. It first checks that the weights belong to these settings.

    The verdict `fail` gets no DICOM without `insist`, and another patient's CT gets none even then.
    """

    def __init__(
        self,
        *,
        config: Mapping[str, Any],
        bundle_root: Path | str,
        other_runs: Sequence[Path | str] | None,
        site: Path | str | None,
        insist: bool,
    ) -> None:
        if not isinstance(other_runs, list | tuple):
            raise InputError("""Name the runs to average with as a list: `--other_runs '["RUN2","RUN3"]'`.""")
        if not isinstance(insist, bool):
            raise InputError(f"The setting insist takes True or False, not {insist!r}.")
        roots = [Path(str(root)) for root in (bundle_root, *other_runs)]
        hashes = [bundles.weights_sha256(root) for root in roots]
        for root in roots:
            bundles.check_same_settings(
                bundles.read_config(root, "inference"),
                config,
                ids=("pixel_mm", "window_hu", "context_slices", "network_transforms"),
                owner=f"The bundle {root.name}",
                remedy="Weights work only with the settings that they were trained with, "
                "and averaged runs must share them.",
            )
        doubts = dict.fromkeys(doubt for root in roots for doubt in _doubts_about(root, config))
        self.checks = [Check("weights", "warn", doubt) for doubt in doubts]
        self.name, self.insist = bundles.read_metadata(roots[0])["cbct2ct"]["bundle"], insist
        self.runs, self.weights_sha256 = len(roots), hashes[0] if len(roots) == 1 else digest(hashes)
        self.site = read_site(site)
        self.settings = {"weights": hashes, "site": asdict(self.site)}

    def __call__(self, data: Mapping[str, Any], folder: Path) -> dict[str, Any]:
        case, planning = data["case"], data.get("planning")
        record = {"case": case.name, **findings([*self.checks, *data["checks"]]), "notes": list(data["notes"])}
        record |= {"bundle": self.name, "runs": self.runs, "weights_sha256": self.weights_sha256, **data["facts"]}
        record |= {"simulated": case.simulated, "planning_ct_used": planning is not None}
        record["frame_uid"] = (data["planning_ct"] if record["frame"] == "ct" else case.cbct).frame_uid
        facts = {"Frame": _FRAMES[record["frame"]], "Bundle": f"{self.name}, weights {self.weights_sha256[:16]}"}
        facts["Body mask"] = record["body_mask"]
        with_dicom = case.cbct.is_dicom and (record["verdict"] != "fail" or (self.insist and not case.mismatch))
        if "planning_ct" in data and not planning:
            record["notes"].append("The planning CT was not used, so this is the CBCT alone, for inspection.")
        if with_dicom:
            record["density_table"] = self.site.density_table()
            facts["Density table"] = record["density_table"]["note"]
        elif case.cbct.is_dicom:
            record.pop("contours", None)
            record["notes"].append("No DICOM was written." + ("" if case.mismatch else " --insist writes it anyway."))
        if not case.cbct.is_dicom:
            record["input"] = str(case.cbct.path.resolve())
        with ThreadPoolExecutor(1) as beside:
            page = beside.submit(
                conversion_page,
                record=record,
                facts=facts,
                cbct=data["cbct"],
                sct=data["sct"],
                source=data.get("source"),
                ct=planning and (planning.ct, planning.rigid),
                changes=data.get("dvh_changes", ()),
            )
            outputs = data["outputs"] | {"sct": as_whole_numbers(data["outputs"]["sct"])}
            for name, image in outputs.items():
                write_image(image, folder / f"{name}.nii.gz")
            if with_dicom:
                self._write_dicom(outputs["sct"], folder, data, record)
        write_text(folder / "report.html", page.result())
        return record

    def _write_dicom(self, sct: sitk.Image, folder: Path, data: Mapping[str, Any], record: Mapping[str, Any]) -> None:
        from cbct2ct.io.dicom.structure_writer import write_structure_set  # Loads pydicom.
        from cbct2ct.io.dicom.writer import write_ct_series

        series = write_ct_series(
            sct,
            folder / "dicom",
            source=data["case"].cbct,
            frame_of=data["planning_ct"] if record["frame"] == "ct" else None,
            weights_sha256=self.weights_sha256,
            site=self.site,
            failed=record["verdict"] == "fail",
        )
        if "contours" in data:
            write_structure_set(data["contours"], series, folder / "rtstruct.dcm")
