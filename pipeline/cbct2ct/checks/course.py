"""What was assumed, or is in doubt, when a course's fractions were counted and added up."""

from cbct2ct.core.findings import Finding

NO_RECORDS = Finding(
    "fractions", "note", "There are no treatment records, so each day with a CBCT counts as one whole fraction."
)
UNRECORDED_DAYS = Finding(
    "fractions", "note", "{} day(s) with a CBCT have no treatment record, and count as one whole fraction each."
)
UNTREATED_DAYS = Finding(
    "fractions", "note", "{} day(s) with a CBCT do not count: by the records, no fraction was given then."
)
MISSING_RECORDS = Finding(
    "fractions",
    "warn",
    "By their numbers, the records of {} fraction(s) are missing. They count as whole, on assumed days. Export them.",
)
UNCOUNTED_WEEKDAYS = Finding(
    "fractions",
    "warn",
    "{} weekday(s) have neither a CBCT nor a record, and do not count. If the patient was treated then, more has been "
    "delivered: export the treatment records, or give --every-weekday.",
)
ASSUMED_WEEKDAYS = Finding(
    "fractions", "note", "{} weekday(s) without a CBCT or a record count as treated, as requested."
)
PARTIAL_FRACTIONS = Finding(
    "fractions",
    "warn",
    "{} fraction(s) did not get the plan's monitor units. All their beams are scaled alike, by the share that was "
    "given.",
)
OTHER_PLANS_RECORDS = Finding(
    "plans",
    "warn",
    "{} treatment record(s) are left out: they have no date, or are of a plan that no CBCT was estimated for. Their "
    "dose is not included.",
)
UNDATED_SCANS = Finding(
    "fractions",
    "warn",
    "{} CBCT(s) have no date. In the order of their names, they go to any recorded fractions, or else count as one "
    "each.",
)
TOO_MANY_FRACTIONS = Finding(
    "fractions", "warn", "{} fractions are counted, and only {} were planned. Check the export."
)
SEVERAL_SCANS = Finding(
    "day_images", "note", "{} fraction(s) have several CBCTs. The last sound one before the treatment is used."
)
SCANS_APART = Finding(
    "day_images",
    "warn",
    "On {} day(s) the CBCTs lie hours apart, or have no times, and count as one fraction. Export the treatment "
    "records to be sure.",
)
NO_SCAN = Finding(
    "day_images", "note", "{} fraction(s) have no CBCT, and take the dose of the nearest day that has one."
)
UNUSABLE_SCANS = Finding(
    "day_images",
    "warn",
    "The CBCT of {} fraction(s) failed, gave no dose, or was estimated for another plan. They take the dose of the "
    "nearest day that is sound.",
)
AS_PLANNED = Finding("day_images", "warn", "{} fraction(s) are of a plan without any sound CBCT, and count as planned.")
DAYS_IN_DOUBT = Finding(
    "day_images", "warn", "The image or the estimate of {} day(s) has a warning, and is used. Read their pages."
)
KEPT_DAYS = Finding(
    "day_images",
    "note",
    "{} CBCT(s) are no longer in the export, and count by their results. To drop one, remove its folder from the "
    "output.",
)
REPLANNED = Finding(
    "plans",
    "note",
    "Plan {} takes over after {} fraction(s), and the course still has {}. The first plan is the reference.",
)
UNCLEAR_REPLAN = Finding(
    "plans",
    "warn",
    "Plan {} has {} fraction(s), which are neither those that were left nor the whole course's. The course is taken "
    "to have {}. Check that.",
)
ADDED_PLAN = Finding(
    "plans", "note", "Plan {} follows a finished one, so its {} fraction(s) and its dose are added to what is planned."
)
CONCURRENT_PLAN = Finding(
    "plans",
    "warn",
    "Plan {} is given beside another, so its {} fraction(s) and its dose are added. Check that.",
)
LACKING_PLAN = Finding(
    "plans",
    "warn",
    "The first plan here has a predecessor that no CBCT was estimated for. Any dose given with that is not included.",
)
UNUSABLE_PLAN = Finding(
    "plans", "warn", "{} CBCT(s) are of a plan whose dose cannot be estimated, and are left out. {}"
)
UNUSED_PLANS = Finding(
    "plans", "note", "The export has {} other plan(s) for treatment that no CBCT was taken for. They are not included."
)
NEW_TARGETS = Finding(
    "plans",
    "note",
    "{} target(s) are not on the first plan. They are judged day by day, and their dose is not added up.",
)
SMALLER_GRID = Finding(
    "dose_grid",
    "warn",
    "The dose grid of plan {} cuts its beams inside the first plan's grid. Structures beyond it lack that dose. "
    "Export it on a larger grid.",
)
NEW_CT = Finding(
    "new_ct", "note", "The dose of plan {} is carried from its own CT to the first, by a deformable registration."
)
NEW_CT_DOUBT = Finding("new_ct", "warn", "Between the two planning CTs: {}")
NOT_ADDED_UP = Finding("course", "fail", "The dose cannot be added up. {}")
