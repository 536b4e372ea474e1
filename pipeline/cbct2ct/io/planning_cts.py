"""Planning CTs alone, as the cases of a bundle that simulates its own CBCTs."""

from pathlib import Path

from cbct2ct.errors import InputError
from cbct2ct.io import layout
from cbct2ct.io.case import Case
from cbct2ct.io.cases import find_images, manifest_of
from cbct2ct.io.catalog import Catalog
from cbct2ct.io.dicom.series import Kind
from cbct2ct.io.files import require_exists
from cbct2ct.io.manifest import read_manifest
from cbct2ct.io.names import require_unique, safe_name
from cbct2ct.io.patients import group_by_patient


def planning_ct_cases(source: Path) -> list[Case]:
    """From a CT, a folder, or a manifest's `ct` column. Each CT stands in as its own CBCT."""
    require_exists(source)
    if not (manifest := manifest_of(source.absolute())):
        cases = [Case(name, ct, ct, aligned=True, simulated=True) for name, ct in find_images(source).items()]
        return group_by_patient(cases, [], compare_cts=True)
    catalog = Catalog(need_ct=True, series=())
    by_ct: dict[str, Case] = {}
    for row in read_manifest(manifest, needs="ct"):
        if not (path := row.path("ct")):
            raise InputError(f"{row} gives no planning CT. Fill in its ct cell, or remove the row.")
        ct = catalog.scan(path, Kind.CT, series_id=row.text("ct_series"))
        name = (
            safe_name(row.text("case")) if row.text("case") else layout.case_name(layout.parse(path), manifest.parent)
        )
        case = Case(name, ct, ct, patient=row.text("patient"), split=row.split(), aligned=True, simulated=True)
        by_ct.setdefault(str(ct), case)
    require_unique((case.name, case.cbct) for case in by_ct.values())
    return group_by_patient(list(by_ct.values()), [], compare_cts=True)
