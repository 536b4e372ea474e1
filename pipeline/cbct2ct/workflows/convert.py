"""From CBCTs to synthetic CTs."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import SimpleITK as sitk

from cbct2ct.cases.case import Case
from cbct2ct.core.findings import Check, Checked
from cbct2ct.core.process import job, rank_and_world_size, several
from cbct2ct.errors import InputError
from cbct2ct.io.images import Scan
from cbct2ct.io.manifest import write_csv
from cbct2ct.launch import BundleConfig, as_text
from cbct2ct.outlines import resolve_method
from cbct2ct.planning_ct.cache import PlanningCTCache
from cbct2ct.store import bundles
from cbct2ct.store.batch import refuse_oversized
from cbct2ct.store.datalist import read_test_cases, scan_hashes
from cbct2ct.store.results import Outcome, raise_failures
from cbct2ct.store.runs import TrainingRecord

Bundles = str | Path | Sequence[str | Path]


@job("convert")
def convert(
    source: Path | str,
    *,
    out: Path | str,
    bundle: Bundles = bundles.DEFAULT_BUNDLE,
    ct: Path | str | None = None,
    frame: str | None = None,
    mask: str | None = None,
    insist: bool = False,
    dose: bool = False,
    rtstruct: Path | str | None = None,
    rtplan: Path | str | None = None,
    rtdose: Path | str | None = None,
    reg: Path | str | None = None,
    isocentre: Sequence[float] | str | None = None,
    deform_targets: bool = False,
    site: Path | str | None = None,
    goals: Path | str | None = None,
    series: Sequence[str] = (),
    overwrite: bool = False,
    overrides: Mapping[str, Any] | None = None,
) -> list[Outcome]:
    """Turn CBCTs into synthetic CTs, each with a report and a verdict. A bad case fails alone: see its outcome.

    Args:
        source: a scan, a folder, a zip or a manifest.
        out: the folder that gets a folder for each case. Finished cases are skipped, unless `overwrite` is set.
        bundle: a trained bundle, or several to average.
        ct, rtstruct, rtplan, rtdose: the planning CT and its RT files, if they do not lie with the CBCT.
        reg: the treatment's DICOM registration, if it lies apart or is one of several.
        frame: write in the frame of the `cbct` or of the `ct`.
        mask: the method of the body mask, in place of the bundle's.
        insist: write DICOM even if the verdict is `fail`.
        dose: also estimate the day's dose. `isocentre` places the plan, as X, Y, Z in the CBCT or as `fit`.
        deform_targets: deform the targets as the organs are, in place of keeping their shape.
        site: a file with the scanner identity for DICOM, and the goals and limits on dose.
        goals: a CSV file of clinical goals, in place of those in the site file.
        series: choices among DICOM series, such as `ct=ID`.
        overrides: any other settings of the bundle.

    Example:
        >>> (outcome,) = cbct2ct.convert("cbct/", ct="planning_ct/", out="synthetic")
        >>> outcome.status, outcome.record.planning_ct_used
        ('done', True)
    """
    if isinstance(source, sitk.Image) or isinstance(ct, sitk.Image):
        raise InputError("`convert` takes paths. For SimpleITK images, use `cbct2ct.convert_image`.")
    settings: dict[str, Any] = {"ct": ct, "site": site, "goals": goals, "overwrite": overwrite}
    settings |= {"rtstruct": rtstruct, "rtplan": rtplan, "rtdose": rtdose, "reg": reg}
    settings |= {"insist": insist or None, "dose": dose or None, "deform_targets": deform_targets or None}
    place = as_text(isocentre)[0] if isinstance(isocentre, str) else np.asarray(isocentre).tolist()
    return Conversions(out, bundle, frame, mask, overrides, series=series, isocentre=place, **settings).run(source)[1]


class Conversions:
    """Converts one source after another into `out`, with the `chosen` bundle, frame, mask and overrides."""

    def __init__(self, out: Path | str, *chosen: Any, series: Sequence[str], **settings: Any) -> None:
        self.out, self.overwrite, self._loaded = Path(out), settings["overwrite"], dict[str, Any]()
        self._cache = PlanningCTCache()
        self._config = partial(_config, *chosen, output_dir=out, series=as_text(series) or None, **settings)

    def cases(self, source: Path | str) -> Sequence[Case] | None:
        """The cases in `source`. None if only MONAI can build them."""
        return self._config(dataset_dir=source).cases()

    def load(self) -> None:
        """Check the settings and load the network now, for a caller that will pick among the `cases`.

        From now on the last planning CT stays ready too, with what has been worked out from its plan.
        """
        self._cache.lasting = True
        if (config := self._config()).cases() is None:
            raise InputError("A node picks among the bundle's `cases`, so it takes no setting that changes those.")
        with self._converter(config, cases=()) as converter:
            converter.open()

    def run(self, source: Path | str, cases: Sequence[Case] | None = None) -> tuple[Sequence[Case], list[Outcome]]:
        """Convert these `cases` of the source, or else all. Give them with their outcomes."""
        config, cache = self._config(dataset_dir=source), self._cache
        cases = cases or config.cases()
        refuse_oversized(cases or (), self.out)
        rank, world_size = rank_and_world_size()
        own = (cases or ())[rank::world_size]
        for case in [case for case in own if self.overwrite or not (self.out / case.name).exists()][:1]:
            if case.ct and case.verdict != "fail":  # It is made ready while MONAI is imported, on only one core.
                cache.start(case.ct)
        with self._converter(config, cases=cases, planning_ct_cache=cache) as converter:
            converter.run()
        return converter.batch.cases, converter.outcomes

    @contextmanager
    def _converter(self, config: BundleConfig, **built: Any) -> Iterator[Any]:
        with config.parsed(**built) as parser:
            converter = parser.get_parsed_content("evaluator")
            converter.loaded = self._loaded
            yield converter


@dataclass(frozen=True)
class SyntheticCT(Checked):
    """A synthetic CT in whole HU, and its checks. With a planning CT, `source` says which scan each voxel is from.

    `doubt` says where it may be wrong, as `doubt.nii.gz` does.
    """

    image: sitk.Image
    source: sitk.Image | None
    checks: Sequence[Check]
    doubt: sitk.Image


@job("convert_image")
def convert_image(
    cbct: sitk.Image,
    ct: sitk.Image | None = None,
    *,
    bundle: Bundles = bundles.DEFAULT_BUNDLE,
    frame: str | None = None,
    mask: str | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> SyntheticCT:
    """Convert one scan in memory, by the chain of `convert`. Nothing is written, so look at the `verdict`.

    Args:
        cbct, ct: the CBCT and, unless the bundle needs none, the same patient's planning CT.
        bundle, frame, mask, overrides: as for `convert`.

    Example:
        >>> result = cbct2ct.convert_image(sitk.ReadImage("cbct.nii.gz"), sitk.ReadImage("ct.nii.gz"))
        >>> result.verdict != "fail", result.image.GetPixelIDTypeAsString()
        (True, '16-bit signed integer')
    """
    config = _config(bundle, frame, mask, overrides)
    if not (isinstance(cbct, sitk.Image) and isinstance(ct, sitk.Image | None)):
        raise InputError("`convert_image` takes SimpleITK images. For files, use `cbct2ct.convert`.")
    if unused := config.overrides.keys() & config.contents[0]["cases"].keys() - {"mask_method", "find_ct"}:
        raise InputError(f"The setting {min(unused)} chooses files, and so needs `cbct2ct.convert`.")
    if ct is None and (config.contents[0] | config.chosen)["find_ct"]:
        raise InputError("This bundle needs the planning CT. Give it as the second argument.")
    case = Case("image", Scan(Path("The CBCT"), image=cbct), None if ct is None else Scan(Path("The CT"), image=ct))
    with config.parsed(cases=(case,)) as parser:
        data, checks = parser.get_parsed_content("evaluator").convert_in_memory()
    from cbct2ct.transforms.keys import to_image

    source = to_image(data["source"]) if "source" in data else None
    return SyntheticCT(to_image(data["pred"], rounded=True), source, checks, to_image(data["doubt"]))


def _config(bundle: Bundles, frame: str | None, mask: str | None, overrides: Any, **settings: Any) -> BundleConfig:
    first, *others = map(bundles.find_bundle, several(bundle) or [""])
    bundles.weights_file(first)  # Before a large folder is searched.
    settings |= {"frame": frame and as_text(frame)[0], "mask_method": mask and resolve_method(mask)}
    return BundleConfig(first, "inference", overrides=overrides, other_runs=others or None, **settings)


def convert_test_cases(run: Path, *, data: Path, out: Path) -> Path:
    """Convert the test CBCTs of prepared `data` into `out`, as a user would, ready for `evaluate`."""
    cases, record = read_test_cases(data), TrainingRecord.find(run)
    if record and any(scan_hashes(case) & set(record.seen_scans) for case in cases):
        raise InputError(
            f"The run {run.name} has trained or validated on test cases of {data}. Use the split that it trained with."
        )
    rows = [
        {"case": case["case"], "cbct": str(case["reference_cbct"]), "simulated": "yes" if case["simulated"] else "no"}
        for case in cases
    ]
    if bundles.read_config(run, "inference")["mask_method"] in ("file", "external"):  # The image cannot give these.
        rows = [row | {"mask": str(case["reference_mask"])} for row, case in zip(rows, cases, strict=True)]
    with TemporaryDirectory() as scratch:
        write_csv(Path(scratch, "test.csv"), rows)
        outcomes = convert(Path(scratch, "test.csv"), bundle=run, out=out)
    if any(outcome.error for outcome in outcomes):  # A poor verdict is no reason not to score a case.
        raise_failures(outcomes)
    return out
