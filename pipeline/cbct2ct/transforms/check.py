"""The checks of a finished synthetic CT."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict

from monai.transforms import Transform

from cbct2ct.checks.anatomy import check_against_cbct, check_values
from cbct2ct.checks.coverage import check_coverage, check_metal
from cbct2ct.checks.depth import depth_change
from cbct2ct.checks.traits import check_familiar
from cbct2ct.transforms.restore import on_input_grid
from cbct2ct.transforms.scan import Data, with_findings


class CheckResultd(Transform):
    """Adds the `checks` that apply. `seen_ranges` holds the traits of the scans that the network knows."""

    def __init__(self, *, seen_ranges: Mapping[str, Sequence[float]] | None) -> None:
        self.seen_ranges = seen_ranges

    def __call__(self, data: Mapping) -> Data:
        field, body = (
            on_input_grid(each, data) for each in (data["full_field"], data.get("outline", data["full_body"]))
        )
        sct, planning, series = data["seen_sct"], data.get("planning"), data["case"].cbct.series
        checks = [check_familiar(data["facts"]["traits"], self.seen_ranges)] if self.seen_ranges else []
        checks += [*check_coverage(body, field, filled=bool(planning)), check_metal(sct)]
        checks += check_values(sct, planning.placed.on_cbct() if planning else None, body)
        checks += check_against_cbct(data["cbct"], sct, field=field, body=body)
        position = series.position if series else ""
        if planning and (
            change := depth_change(data["sct"], planning.ct, planning.rigid, field=field, position=position)
        ):
            return with_findings(data, checks=[*checks, *change.checks()], depth_change=asdict(change))
        return with_findings(data, checks=checks)
