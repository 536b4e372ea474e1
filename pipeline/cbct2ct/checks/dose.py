"""Checks of contours and doses. They count structures and name none, since people type patients' names into those."""

from cbct2ct.core.findings import Finding, Limit

NO_CONTOURS = Finding("contours", "warn", "No contours were carried. {}")
NOT_CARRIED_STRUCTURE = Finding("contours", "warn", "Structure number {} was not carried. {}")
NO_TREATMENT = Finding("dose", "warn", "`dose` would refuse {}. {}")
NO_ESTIMATE = Finding("dose", "warn", "No dose was estimated, since the synthetic CT failed its checks.")
PLACED_BY_FIT = Finding(
    "isocentre",
    "warn",
    "The plan is placed by our own fit of the bones, which hides the day's set-up error. "
    "Export the treatment's REG to include it.",
)
# A failure of either stops the case. An engine that is this far off has other beams or another patient in it.
ISOCENTRE = Limit("isocentre", warn=50, fail=50).saying(
    "The plan is placed by {1}. By the bones, its isocentre is {0:.1f} mm off.",
    "That cannot be how the patient was treated. Export the treatment's REG, or give `--isocentre X,Y,Z` in the "
    "CBCT's frame, or `--isocentre fit`.",
)
BEAM_MODEL = Limit("beam_model", warn=10, fail=30).saying(
    "On the planning CT, our dose differs from the plan's by {:.1f}%.",
    "The estimate is unreliable. Check that plan, dose and CT belong together, and recalculate it.",
)
TARGETS_SEEN = Limit("targets_seen", warn=0.99, fail=0).saying(
    "The CBCT shows at least {:.0%} of each target.", "A change round the rest is not in the estimate."
)
REPLAN = Finding(
    "replanning", "warn", "Replanning deserves a look: the estimate exceeds a limit for {} target(s) and {} organ(s)."
)
NO_TARGET = Finding(
    "replanning",
    "warn",
    "No target lies in the dose grid, so the estimate cannot say whether the plan still fits. "
    "Give the targets the type PTV, CTV or GTV.",
)
PLAN_FITS = Finding(
    "replanning", "pass", "The estimate gives no reason to replan: every structure is within its limits."
)

ASSUMED_FRAME = Finding(
    "frame", "warn", "{} are taken to share a frame of reference, though only one of them names its own."
)
OTHER_PATIENTS_DOSE = Finding("same_patient", "warn", "{} have different {}.")
SUMMED_BEAMS = Finding("beams", "warn", "One dose is the sum of {} beams. Check that they are all.")
SKIPPED_STRUCTURES = Finding(
    "structures", "note", "{} structure(s) without a volume are skipped: points, lines or empty ones."
)
BEYOND_GRID = Finding(
    "structures", "warn", "{} structure(s) reach beyond the dose grid. Their doses are those of the part inside."
)
