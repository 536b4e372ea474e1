"""Checks of a planning CT's fit to a CBCT."""

from dataclasses import replace

from cbct2ct.core.findings import Check, Finding, Limit

SIMILARITY = Limit("similarity", warn=0.75, fail=0.6).saying(
    "The bones of the two scans match with a similarity of {:.2f}.",
    "One patient's give 0.75 or more. Check that both scans show the same patient and site.",
)
OVERLAP = Limit("overlap", warn=0.6, fail=0.3).saying(
    "The planning CT covers {:.0%} of the CBCT's tissue.", "Check that the whole planning CT was exported."
)
STORED_ALIGNMENT = Limit("stored_alignment", warn=5, fail=100).saying(
    "The bones fit {:.1f} mm from the alignment that the DICOM files store.",
    "The images are paired by the fit of the bones; look at the pictures, and check that the REG is this pair's.",
)
GIVEN_ALIGNMENT = Limit("given_alignment", warn=4, fail=12).saying(
    "The given alignment is used, and lies {:.1f} mm from the nearest fit of the bones.",
    "Check it. A transform must take CBCT points to CT points.",
)
JACOBIAN = Limit("jacobian", warn=0.2, fail=1e-6).saying(
    "The deformation's least Jacobian in the body is {:.2f}.",
    "It crushes or folds tissue. Look at the pictures, or register rigidly.",
)
UNCLEAR_LEVEL = Finding(
    "level",
    "fail",
    "The fit may be a vertebra off: another level fits as well, or would lie beyond the planning CT's end. Export the "
    "whole planning CT, and the treatment's REG.",
)
CT_NOT_USED = Finding("planning_ct", "warn", "The planning CT was not used, so this is the CBCT alone, for inspection.")
PAIR_LEFT_OUT = Finding("cohort", "warn", "The pair is left out.")
# A body is nearly symmetric, so a mirrored scan fits fairly well. Its own mirror image then fits better by this much.
MIRROR_LEAD = 0.03


def check_fit(similarity: float, mirror_similarity: float, overlap: float) -> list[Check]:
    """Judge a rigid fit. A mirrored scan comes first, since it explains a poor similarity."""
    lead, checks = round(mirror_similarity - similarity, 4), [SIMILARITY(similarity), OVERLAP(overlap)]
    figures = f"(similarity {mirror_similarity:.2f} against {similarity:.2f})"
    if lead > MIRROR_LEAD and SIMILARITY(mirror_similarity).verdict != "fail":
        message = f"One scan is mirrored: the CT's mirror image fits better {figures}. Export both scans again."
        return [Check("mirroring", "fail", message, lead), *checks]
    return [*checks, Check("mirroring", "pass", f"The CT's mirror image is no real match {figures}.", lead)]


def accepted(check: Check) -> Check:
    """The check for a pair that the user has seen and keeps: a failure becomes a warning."""
    if check.verdict != "fail":
        return check
    return replace(check, verdict="warn", message=f"{check.message} The manifest accepts the pair.")
