"""Checks of contours and doses. They count structures and name none, since people type patients' names into those."""

from collections.abc import Sequence
from dataclasses import replace

from cbct2ct.core.findings import Check, Finding, Limit, at_most_warning

NO_CONTOURS = Finding("contours", "warn", "No contours were carried. {}")
UNUSABLE_STRUCTURE = Finding("contours", "warn", "Structure number {} is left out: {}. Correct it, and export again.")
FLATTENED_STRUCTURE = Finding(
    "contours", "note", "Structure number {} has a contour that is {:.1f} mm out of plane, and was flattened."
)
OPEN_CONTOURS = Finding(
    "contours", "warn", "Structure number {} has {} open contour(s) among its closed ones. They add nothing to it."
)
DRAWN_ON_ANOTHER_SERIES = Finding(
    "structure_set",
    "warn",
    "The structure set was drawn on another series than this planning CT, so its contours may not fit. Export it.",
)
SET_OF_ANOTHER_SCAN = Finding(
    "choice",
    "warn",
    "No contours were carried: the structure set in the planning CT's frame was drawn on another series. Export that "
    "series, or name the set with --rtstruct.",
)
NOT_THE_PLANS_SET = Finding("structure_set", "warn", "The structure set is not the one that the plan refers to.")
PLAN_NOT_LIVE = Finding("plan", "warn", "The named plan is rejected, or is not meant for treatment.")
NOT_THE_CBCTS_PLAN = Finding("plan", "warn", "The CBCT refers to another plan than this one. Export that plan.")
PLAN_BY_DOSE = Finding(
    "choice", "warn", "Of several plans, only this one has a dose. Check that it is the one treated, or give --rtplan."
)
DOSE_OF_NO_PLAN = Finding("plan", "warn", "The dose refers to no plan. Check that it is this plan's.")
ISOCENTRES_DIFFER = Finding(
    "isocentre",
    "warn",
    "The isocentres that are marked in the CBCT lie up to {:.1f} mm apart, so the couch moved round the scan. The "
    "plan is placed on {}. Export the treatment's REG to be sure.",
)
NO_TREATMENT = Finding("dose", "warn", "`dose` would refuse {}. {}")
NO_ESTIMATE = Finding("dose", "warn", "No dose was estimated, since a check failed.")
PLACED_BY_FIT = Finding(
    "isocentre",
    "warn",
    "The plan is placed by our own fit of the bones, which hides the day's set-up error. "
    "Export the treatment's REG to include it.",
)
# A failure of either stops the case. An engine that is this far off has other beams or another patient in it.
ISOCENTRE = Limit("isocentre", warn=10, fail=50).saying(
    "The plan is placed by {1}. By {2}, its isocentre is {0:.1f} mm off.",
    "That is hardly how the patient was treated. Export the treatment's REG, or give `--isocentre X,Y,Z` in the "
    "CBCT's frame, or `--isocentre fit`.",
)
# Real plans give 3 to 6% at a scale within 12% of 1. Beams that are turned wrongly give 14%, or a scale of 1.3.
_WRONG = "Check that plan, dose and CT belong together, and recalculate the plan in the planning system."
BEAM_MODEL = Limit("beam_model", warn=8, fail=13).saying(
    "On the planning CT, our dose differs from the plan's by {:.1f}%.", f"The estimate is unreliable. {_WRONG}"
)
DOSE_SCALE = Limit("dose_scale", warn=1.15, fail=1.25).saying(
    "The planned dose is {1:.2f} times what the plan's monitor units give.",
    f"If a monitor unit does not give 1 cGy at the dose maximum here, set cgy_per_mu in the site file. {_WRONG}",
)
WEDGED_DOSE_SCALE = replace(DOSE_SCALE, warn=1.35, fail=1.6)  # Makers' wedges let through very different shares.
UNKNOWN_SCALE = Finding(
    "dose_scale", "warn", "The plan gives no number of fractions, so its dose's scale is unchecked."
)
BOLUS_ABSENT = Finding(
    "overrides",
    "warn",
    "The CBCT shows {1:.0%} of the plan's bolus, structure number {0}, in its place. The estimate follows the CBCT. If "
    "the bolus was put on after the scan, the estimate is too low at the skin.",
)
BOLUS_AS_WATER = Finding("overrides", "note", "The bolus of structure number {} has no density, and is taken as water.")
OVERRIDE_HIDES = Finding(
    "overrides",
    "warn",
    "Under the density override of structure number {}, the relative density has gone from {:.2f} to {:.2f}. The "
    "estimate keeps the override, and so misses that change.",
)
DOSE_IN_NO_DATA = Limit("dose_in_no_data", warn=2, fail=5).saying(
    "Where neither scan shows the body, the beams give up to {:.1f}% of the highest dose.",
    "A dose through that part is wrong. Give a planning CT that covers it.",
)
TARGET_IN_NO_DATA = Finding("dose_in_no_data", "fail", "A target lies where neither scan shows the whole body.")
LOST_STRUCTURE = Finding(
    "contours", "fail", "Structure number {} is a target or overrides the density, so no dose is estimated without it."
)
TARGETS_IN_GRID = Limit("targets_in_grid", warn=0.99, fail=0.5).saying(
    "The dose grid holds at least {:.0%} of each target.", "The rest is not judged. Export the dose on a larger grid."
)
TARGETS_SEEN = Limit("targets_seen", warn=0.99, fail=0.25).saying(
    "The CBCT shows at least {:.0%} of each target.", "A change round the rest is not in the estimate."
)
_SEE_DOUBT = "The dose there may be off. Look at the map of doubt in the viewer."
DOUBT_IN_TARGET = Limit("doubt_in_target", warn=0.98, fail=0.1).saying(
    "At least {:.1%} of each target is clear of patches of doubt.", _SEE_DOUBT
)
DOUBT_IN_BEAMS = Limit("doubt_in_beams", warn=0.01, fail=0.5).saying(
    "Patches of doubt take up {1:.1f} cc of the beams, and get {0:.1%} of the planned dose in them.", _SEE_DOUBT
)
REPLAN = Finding(
    "replanning",
    "warn",
    "Replanning deserves a look: the estimate misses a goal or a limit for {} target(s) and {} organ(s).",
)
NO_TARGET = Finding(
    "replanning",
    "warn",
    "No target lies in the dose grid, so the estimate cannot say whether the plan still fits. "
    "Give the targets the type PTV, CTV or GTV.",
)
PLAN_FITS = Finding(
    "replanning", "pass", "The estimate gives no reason to replan: every structure is within its goals and limits."
)
UNMATCHED_GOAL = Finding("goals", "warn", "The goal `{}` {}, and is not judged. Correct it, or give an alias.")
MISSED_GOALS = Finding("goals", "note", "The plan itself misses {} goal(s). They count only if they get worse.")
GOALS_OF_COURSE = Finding(
    "goals",
    "note",
    "This plan follows another, and may give only a part of the course's dose. So `cbct2ct course` judges the goals "
    "in Gy, and the limits apply here.",
)
ASSUMED_PRESCRIPTION = Finding(
    "goals",
    "note",
    "The plan names no prescription that fits, so a goal's 100% is a target's planned median dose, {:g} Gy. To set "
    "another, end the goal as in `of 60Gy`.",
)
TARGET_NOT_FOUND = Finding(
    "target_fit",
    "warn",
    "The scan does not show clearly where {} target(s) lie: too little detail, or several places that fit. They "
    "follow the tissue round them, so their dose may be wrong. Check their contours in the viewer.",
)
OUTSIDE_PTV = Finding(
    "margin", "warn", "In the treated position, {:.0%} of a CTV has left its PTV. Check the match, and the margin."
)
MOST_OUTSIDE_PTV = 0.01
# Flat tissue matches noise by up to 0.2. Of the lead, 0.1 comes from agreeing with the deformation.
LEAST_TARGET_MATCH, LEAST_TARGET_LEAD = 0.3, 0.06

ASSUMED_FRAME = Finding(
    "frame", "warn", "{} are taken to share a frame of reference, though only one of them names its own."
)
OTHER_PATIENTS_DOSE = Finding("same_patient", "warn", "{} have different {}.")
SUMMED_BEAMS = Finding(
    "beams",
    "warn",
    "A dose is the sum of {} beams or fraction groups. Put its plan beside them, to show that they are all.",
)
PARTIAL_DOSE = Finding(
    "beams",
    "warn",
    "A dose is {}, and is used as it is. For a whole plan's, give a folder with the plan and all its doses.",
)
EFFECTIVE_DOSE = Finding("beams", "warn", "A dose is weighted for biological effect (Dose Type EFFECTIVE).")
SKIPPED_STRUCTURES = Finding(
    "structures", "note", "{} structure(s) without a volume are skipped: points, lines or empty ones."
)
BEYOND_GRID = Finding(
    "structures", "warn", "{} structure(s) reach beyond the dose grid. Their doses are those of the part inside."
)
UNMATCHED_STRUCTURES = Finding(
    "structures", "warn", "{} planning structure(s) have no match in the synthetic CT's set, and are not compared."
)


def is_trusted_fit(match: float, lead: float) -> bool:
    """Whether a target's fit is good, and better than any other."""
    return match >= LEAST_TARGET_MATCH and lead >= LEAST_TARGET_LEAD


def of_targets(limit: Limit, shares: Sequence[float]) -> Check:
    """Judge the targets' least share. That fails only if the largest does: a plan can have one far from the others."""
    check = limit(min(shares, default=1.0))
    return check if limit(max(shares, default=1.0)).verdict == "fail" else at_most_warning(check)
