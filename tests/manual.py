"""Following the manual as a reader does. It needs nothing but Python, so that it can check an installed copy too."""

import json
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
TUTORIAL = ROOT / "docs" / "first-patient.md"
_FIGURE = re.compile(r"([+-]?\d+\.\d+)")
# A page's figures were printed on another processor.
_LEEWAY = 0.5


def blocks(page):
    """Each fenced block's language and text."""
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def is_quote_of(quoted, printed):
    """Whether a page's line is this printed one, but for spaces, `...` and the figures' last digits."""
    parts = _FIGURE.split(" ".join(quoted.split()))
    texts = [".*".join(map(re.escape, part.split("..."))) for part in parts[::2]]
    found = re.fullmatch(_FIGURE.pattern.join(texts), " ".join(printed.split()))
    pairs = zip(parts[1::2], found.groups(), strict=True) if found else ()
    return bool(found) and all(abs(float(ours) - float(theirs)) <= _LEEWAY for ours, theirs in pairs)


def follow_tutorial(run, folder):
    """Give each command to `run`, which returns its standard output and error, and check all that the page says."""
    printed = []
    for language, text in blocks(TUTORIAL):
        if language == "sh":
            (command,) = text.splitlines()
            out, err = run(command)
            printed = out.splitlines() + err.splitlines()
            if command.startswith("cbct2ct demo"):
                check_demo(out, folder / "demo")
        else:
            for quoted in text.splitlines():
                assert any(is_quote_of(quoted, line) for line in printed), "\n".join([f"No `{quoted}` in:", *printed])
    (day,) = (folder / "today").glob("cbct-20250324-*")
    _check_fraction_16(day)


def check_demo(out, folder):
    """The demo ends on its course's page, and finds what was done to its patient."""
    page = Path(out.strip())
    html, course = page.read_text("utf-8"), json.loads(page.with_name("course.json").read_text("utf-8"))
    assert page.parents[1] == (folder / "results").resolve() and "SIMULATED PATIENT" in html
    assert course["advice"] in html and "://" not in html.replace("http://www.w3.org", "")
    assert (course["action"], course["verdict"]) == ("replan", "pass"), course["reasons"]
    assert (course["fractions_delivered"], course["fractions_planned"]) == (16, 39)
    assert {one["known_from"] for one in course["fractions"]} == {"record"}
    days = [(one["number"], one["image_verdict"], one["plan_verdict"]) for one in course["fractions"] if one["case"]]
    assert days == [(1, "pass", "pass"), (6, "pass", "pass"), (11, "pass", "warn"), (16, "pass", "warn")], days
    assert abs(course["structures"][0]["planned"]["dmean_gy"] - 78) < 1
    assert page.with_name("rtdose_delivered.dcm").is_file()
    for case, lost_mm in {"fraction_01": 0, "fraction_06": 5, "fraction_11": 10, "fraction_16": 14}.items():
        result = json.loads((folder / "results" / case / "result.json").read_text("utf-8"))
        outline_mm = dict(zip(*map(result["depth_change"].get, ("gantry_deg", "outline_mm")), strict=True))
        assert result["simulated"] and abs(outline_mm[0] + lost_mm) < 1 and abs(outline_mm[180]) < 1, case
        assert f'href="../{case}/report.html"' in html
    _check_fraction_16(folder / "results" / "fraction_16")


def _check_fraction_16(day):
    result = json.loads((day / "result.json").read_text("utf-8"))
    ctv, target = result["dose"]["structures"][0], result["dose"]["targets"][0]
    assert (result["image_verdict"], result["plan_verdict"]) == ("pass", "warn"), result["reasons"]
    # By hand: 14 mm of fat or more along each beam, at about 0.4% a millimetre.
    assert ctv["name"] == "CTV" and 1.05 < ctv["today"]["dmean_gy"] / ctv["planned"]["dmean_gy"] < 1.08
    assert all(abs(found - true) < 0.7 for found, true in zip(target["from_treated_mm"], (0, -1.5, 1), strict=True))
    assert len(list(day.glob("dicom/*.dcm"))) > 30 and all(
        (day / f"rt{one}.dcm").is_file() for one in ("struct", "dose")
    )
    assert "SIMULATED PATIENT" in (day / "report.html").read_text("utf-8")
