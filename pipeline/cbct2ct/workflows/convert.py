"""From CBCTs to synthetic CTs, with a trained bundle."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from cbct2ct.errors import InputError
from cbct2ct.io import bundle as bundles
from cbct2ct.io.atomic import write_text
from cbct2ct.io.batch import Outcome
from cbct2ct.io.images import write_image
from cbct2ct.io.records import digest, read_json
from cbct2ct.io.rounding import as_whole_numbers
from cbct2ct.io.site import read_site
from cbct2ct.report.conversion import conversion_page
from cbct2ct.workflows.configs import as_text, bundle_workflow


def convert(
    source: Path | str,
    *,
    bundle: str | Path | Sequence[str | Path],
    out: Path | str,
    ct: Path | str | None = None,
    site: Path | str | None = None,
    series: Sequence[str] = (),
    overwrite: bool = False,
    overrides: Mapping[str, Any] | None = None,
) -> list[Outcome]:
    """Run the bundle's `inference` on a scan, a folder or a manifest. Several bundles are averaged.

    A bad case fails alone: see each outcome's `status`.
    """
    first, *others = map(bundles.find_bundle, [bundle] if isinstance(bundle, str | Path) else bundle)
    bundles.weights_file(first)  # Before a large folder is searched.
    with bundle_workflow(
        first,
        "inference",
        run_id="evaluator",
        overrides=overrides,
        dataset_dir=source,
        output_dir=out,
        ct=ct,
        site=site,
        series=as_text(series),
        other_runs=others or None,
        overwrite=overwrite,
    ) as workflow:
        converter = workflow.run()[0]
        converter.run()
    return converter.outcomes


def _doubts_about(root: Path) -> Iterator[str]:
    if (root / bundles.TRAINING_RECORD).is_file():
        record = read_json(root / bundles.TRAINING_RECORD)
        if not record["finished"]:
            yield "These weights come from a training run that has not finished."
        if record["best"] and record["best"]["mae_hu"] >= record["best"]["cbct_mae_hu"]:
            yield "On their validation cases, these weights were no better than the raw CBCT."


class ResultWriter:
    """What a bundle's config names to write each case. It first checks that the weights belong to these settings."""

    def __init__(
        self,
        *,
        config: Mapping[str, Any],
        bundle_root: Path | str,
        other_runs: Sequence[Path | str] | None,
        site: Path | str | None,
    ) -> None:
        if not isinstance(other_runs, list | tuple):
            raise InputError("""Name the runs to average with as a list: `--other_runs '["RUN2","RUN3"]'`.""")
        roots = [Path(str(root)) for root in (bundle_root, *other_runs)]
        hashes = [bundles.weights_sha256(root) for root in roots]
        self.notes: list[str] = []
        for root in roots:
            bundles.check_same_settings(
                bundles.read_config(root, "inference"),
                config,
                ids=("pixel_mm", "window_hu", "context_slices"),
                owner=f"The bundle {root.name}",
                remedy="Weights work only with the settings that they were trained with, "
                "and averaged runs must share them.",
            )
            self.notes += [note for note in _doubts_about(root) if note not in self.notes]
        self.name = bundles.read_metadata(roots[0])["cbct2ct"]["bundle"]
        self.runs, self.weights_sha256 = len(roots), hashes[0] if len(roots) == 1 else digest(hashes)
        self.site = read_site(None if site is None else Path(str(site)))
        self.settings = {"weights": hashes, "site": self.site.density_table()}

    def __call__(self, data: Mapping[str, Any], folder: Path) -> dict[str, Any]:
        case, sct = data["case"], as_whole_numbers(data["sct"])
        record = {"bundle": self.name, "runs": self.runs, "weights_sha256": self.weights_sha256, **data["facts"]}
        record |= {"simulated": case.simulated, "notes": [*self.notes, *data["notes"]]}
        facts = {"Bundle": self.name, "Weights (SHA-256)": self.weights_sha256[:16], "Body mask": record["body_mask"]}
        write_image(sct, folder / "sct.nii.gz")
        if "spread" in data:
            write_image(data["spread"], folder / "spread.nii.gz")
        if case.cbct.is_dicom:
            from cbct2ct.io.dicom.writer import write_ct_series  # Loads pydicom.

            write_ct_series(sct, folder / "dicom", source=case.cbct, weights_sha256=self.weights_sha256, site=self.site)
            record["density_table"] = self.site.density_table()
            facts["Density table"] = record["density_table"]["note"]
        else:
            record["input"] = str(case.cbct.path.resolve())
        notes = [*record["notes"], *(["The CBCT is simulated."] if case.simulated else [])]
        write_text(
            folder / "report.html",
            conversion_page(case=case.name, cbct=data["cbct"], sct=sct, facts=facts, notes=notes),
        )
        return record
