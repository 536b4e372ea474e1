"""An evaluation as JSON content and CSV rows, at full precision. A score that is not finite becomes None."""

from dataclasses import asdict

from cbct2ct.metrics.results import CBCT, Evaluation
from cbct2ct.store.evaluations import EvaluationRecord
from cbct2ct.store.records import plain

CSV_FILES = ("cases.csv", "summary.csv", "paired_tests.csv")


def evaluation_record(evaluation: Evaluation) -> EvaluationRecord:
    """What `evaluation.json` holds."""
    images, shared = evaluation.images, ("runs", "split", "simulated", "notes", "checks", "failed", "skipped")
    return EvaluationRecord(
        **{name: getattr(evaluation, name) for name in shared},
        convention=evaluation.convention.name,
        means=_means(evaluation, evaluation.runs[0]),
        cbct=_means(evaluation, CBCT) if evaluation.has_cbct else None,
        summary={image: evaluation.summary(image) for image in images},
        by_scanner={
            name: {image: evaluation.summary(image, scanner=name) for image in images} for name in evaluation.scanners
        },
        by_tissue={image: evaluation.tissue_summary(image) for image in images},
        paired_tests=_test_rows(evaluation),
        # `patient` can be a hospital's patient ID.
        cases=[{key: value for key, value in vars(case).items() if key != "patient"} for case in evaluation.cases],
    )


def csv_rows(evaluation: Evaluation) -> dict[str, list[dict[str, object]]]:
    """The rows of each of `CSV_FILES`."""
    return {
        name: plain([row | {"convention": evaluation.convention.name} for row in rows(evaluation)])
        for name, rows in zip(CSV_FILES, (_case_rows, _summary_rows, _test_rows), strict=True)
    }


def _means(evaluation: Evaluation, image: str) -> dict[str, float | None]:
    return {metric: summary.mean for metric, summary in evaluation.summary(image).items()}


def _case_rows(evaluation: Evaluation) -> list[dict[str, object]]:
    rows: list[dict[str, object]] = []
    for case in evaluation.cases:
        identity = {key: getattr(case, key) for key in ("case", "scanner", "split", "simulated")}
        for image, scores in case.scores.items():
            tissues = case.tissues[image].items()
            by_tissue = {f"{name}_{key}": value for name, errors in tissues for key, value in asdict(errors).items()}
            rows.append({**identity, "image": image, **asdict(scores), **by_tissue})
    return rows + [{"case": case, "problem": problem} for case, problem in evaluation.failed.items()]


def _summary_rows(evaluation: Evaluation) -> list[dict[str, object]]:
    rows: list[dict[str, object]] = []
    for image in evaluation.images:
        groups = [("all", "all", evaluation.summary(image))]
        groups += [(scanner, "all", evaluation.summary(image, scanner=scanner)) for scanner in evaluation.scanners]
        groups += [("all", tissue, summaries) for tissue, summaries in evaluation.tissue_summary(image).items()]
        rows += [
            {"image": image, "scanner": scanner, "tissue": tissue, "metric": metric, **asdict(summary)}
            | {"split": evaluation.split, "simulated": evaluation.simulated}
            for scanner, tissue, summaries in groups
            for metric, summary in summaries.items()
        ]
    return rows


def _test_rows(evaluation: Evaluation) -> list[dict[str, object]]:
    return [
        {"image": image, "baseline": baseline, "metric": metric, **asdict(test), "simulated": evaluation.simulated}
        for (image, baseline), tests in evaluation.paired_tests.items()
        for metric, test in tests.items()
    ]
