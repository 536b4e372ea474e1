"""Checks of the files that a case is made from, and of the DICOM that is derived from them."""

from cbct2ct.core.findings import Finding, Limit

REFUSED = Finding("input", "fail", "{}")
OTHER_PATIENT = Finding("same_patient", "fail", "{}")
SAME_PATIENT_ID = Finding("same_patient", "pass", "Both scans have the same patient ID.")
NO_PATIENT_IDS = Finding(
    "same_patient", "pass", "There are no two patient IDs to compare, so only the anatomy was compared."
)
ONE_PATIENT_ID = Finding("patient_identity", "warn", "One scan has no patient ID, so the pair cannot be checked.")
OTHER_NAME = Finding("patient_identity", "warn", "{} have one patient ID but different {}. Check that they are one's.")
OTHER_POSITION = Finding(
    "patient_position", "warn", "The {} has the patient position {}, and the {} {}. Check that they belong together."
)
CT_AGE = Limit("ct_age", warn=120, fail=1095).saying(
    "The planning CT is {:.0f} days older than the CBCT.", "Check that it is the CT of this course of treatment."
)
LATER_CT = Finding("ct_age", "warn", "The planning CT was taken {} days after the CBCT, so it was not that day's.")
CHOSEN_BY_DATE = Finding(
    "choice", "warn", "The {} was chosen among several by dates alone. Check that it was in use on the CBCT's day."
)
REG_OF_A_FRAME = Finding(
    "choice", "warn", "The REG names no images, and other CBCTs share this one's frame. Check that it is this scan's."
)
REG_OF_ABSENT_SCAN = Finding(
    "absent_ct",
    "warn",
    "The CBCT's REG links it to another scan than this planning CT. If there was a replan, export that.",
)
TWO_PATIENT_LABELS = Finding(
    "patient_identity",
    "warn",
    "Cases {} and {} share a scan or a DICOM patient ID, but are given different patients. If they are one patient, "
    "say so, or the split may part them.",
)
SERIES_KIND = Finding("series_kind", "warn", "Series {} is given as a {}, but its header suggests a {}.")
UNCLEAR_SERIES = Finding("series_kind", "warn", "{}")
UNUSED_CT = Finding("planning_ct", "note", "{} Until then, no planning CT is used.")
REPEATED_SLICES = Finding("slices", "note", "{} has copies of {} of its slices. Identical copies are used once.")
MISSING_IMAGES = Finding(
    "slices",
    "warn",
    "The {} has {} of the {} images that a REG or structure set lists. Export all of them, and run again.",
)
LOSSY = Finding(
    "lossy", "warn", "Series {} was once compressed with loss, which changes values and detail. Export the original."
)
INTERPOLATED_SLICES = Finding("slices", "warn", "{} It is interpolated, as requested.")
GEOMETRY_CONFLICT = Finding(
    "geometry", "warn", "{} has a qform and an sform in conflict, by {:.2f} mm. The sform is used."
)
UNREAD_FILES = Finding("unread_files", "warn", "{}")
EARLIER_NOTE = Finding("note", "note", "{}")  # From a record of format 1.
NO_LONGER_LISTED = Finding("cohort", "warn", "No longer in the source, and so left out: {}.")

NO_POSITION = Finding("dicom", "warn", "Series {} gives no patient position. A planning system may ask for it.")
SUBSTITUTE_UID = Finding("dicom", "warn", "Series {} has no valid {}, so its synthetic CT gets a substitute.")
EMPTIED_ATTRIBUTE = Finding(
    "dicom", "note", "The source's {} is not valid DICOM, and is left empty in the synthetic CT."
)
MADE_AXIAL = Finding(
    "dicom", "note", "The scan's grid is rotated, so its DICOM series is resampled to a purely axial one."
)
NO_DICOM = Finding("dicom", "warn", "No DICOM was written.{}")

# These tell of files that a case does not use, so they are no reason to redo it.
ABOUT_OTHER_FILES = ("unread_files", "series_kind", "choice", "planning_ct", "same_uid")
