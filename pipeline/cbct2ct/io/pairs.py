"""What the DICOM headers say of a CBCT and its planning CT as a pair."""

from dataclasses import replace

from cbct2ct.io.case import UNKNOWN_SCANNER, Case
from cbct2ct.io.catalog import Catalog
from cbct2ct.io.dicom.registration import IDENTITY
from cbct2ct.io.dicom.series import Kind, Series


def checked_pair(case: Case, catalog: Catalog) -> Case:
    """With what the DICOM headers add: the scanner, the link between the frames, and any reason to refuse."""
    cbct, ct = case.cbct.series, case.ct.series if case.ct else None
    problems = [case.problem]
    problems += [
        f"{scan.path}: {scan.series.problem}"
        for scan in (case.cbct, case.ct)
        if scan and scan.series and scan.series.problem
    ]
    if cbct and case.scanner == UNKNOWN_SCANNER:
        case = replace(case, scanner=cbct.scanner)
    if cbct and ct:
        case = replace(case, mismatch=_other_patient(cbct, ct))
        problems.insert(1, case.mismatch or _wrong_roles(cbct, ct, case.name, catalog.notes))
        if case.cbct_to_ct is None and cbct.frame_uid and cbct.frame_uid == ct.frame_uid:
            case = replace(case, cbct_to_ct=IDENTITY)
        elif case.cbct_to_ct is None and (linking := catalog.registrations(cbct, ct)):
            matrices = tuple(one.matrix(from_uid=cbct.frame_uid, to_uid=ct.frame_uid) for one in linking)
            case = replace(case, cbct_to_ct=matrices[0], registrations=matrices)
    if ct:
        case = replace(case, rt_found=tuple(dict.fromkeys(catalog.rt_files[ct.patient])))
    for series, role in ((cbct, Kind.CBCT), (ct, Kind.CT)):
        if series and series.kind not in (role, Kind.UNKNOWN):
            catalog.notes.append(f"Series {series.id} is given as a {role}, but its header suggests a {series.kind}.")
    return replace(case, problem=next(filter(None, problems), None))


def _other_patient(cbct: Series, ct: Series) -> str | None:
    pair = f"The CBCT ({cbct.id}) and the CT ({ct.id})"
    if cbct.patient and ct.patient and cbct.patient != ct.patient:
        return f"{pair} have different patient IDs. Give the same patient's planning CT."
    if cbct.birth_date and ct.birth_date and cbct.birth_date != ct.birth_date:
        return f"{pair} have different birth dates, so they may be two patients. Check the export."
    return None


def _wrong_roles(cbct: Series, ct: Series, name: str, notes: list[str]) -> str | None:
    pair = f"The CBCT ({cbct.id}) and the CT ({ct.id})"
    if cbct.id == ct.id:
        return f"{pair} are the same series. Give the planning CT as the CT."
    if (cbct.kind, ct.kind) == (Kind.CT, Kind.CBCT):
        return f"{pair} are swapped, by their headers. Swap them back, or say otherwise with --series cbct={cbct.id}."
    if bool(cbct.patient) != bool(ct.patient):
        notes.append(f"One scan of case {name} names no patient, so the pair cannot be checked.")
    elif cbct.patient_name.split()[:1] != ct.patient_name.split()[:1]:
        notes.append(f"The scans of case {name} have one patient ID but different patient names. Check the pair.")
    return None
