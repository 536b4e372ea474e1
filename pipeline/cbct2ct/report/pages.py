"""Self-contained pages from the templates. Every value is escaped, and pictures are embedded."""

import math
from base64 import b64encode
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from hashlib import sha256
from typing import Any

import jinja2
from markupsafe import Markup

from cbct2ct import __version__
from cbct2ct.core.radiotherapy import Person, without_identities
from cbct2ct.io.dicom.objects import date_of
from cbct2ct.io.dicom.series import Series
from cbct2ct.io.dicom.writer import inherited_attributes
from cbct2ct.report.pictures import DIFFERENCE_COLOURS, WINDOW_HU


@dataclass(frozen=True, repr=False)
class Patient:
    """How a page names its patient. It has no `repr`, so that no log or traceback shows it."""

    line: str = "Not named in the files"
    hidden: tuple[Person, ...] = ()

    @classmethod
    def of(cls, series: Series | None, *, show_names: bool) -> Patient:
        """The patient of a scan."""
        if not (series and series.patient):
            return cls()
        if not show_names:
            return cls("Left off by the site's setting", (series.person,))
        found = inherited_attributes(series)[0]
        family, *others = str(found.PatientName or "").partition("=")[0].split("^")
        name, born = (
            ", ".join(filter(None, (family, " ".join(filter(None, others))))),
            date_of(series.person.birth_date),
        )
        return cls(
            " · ".join(
                filter(None, (name, found.PatientID and f"ID {found.PatientID}", f"born {born}" if born else ""))
            )
        )

    def masked(self, text: str) -> str:
        """Text that a planner has typed, without the patient's name and ID if those are to be left off."""
        return without_identities(text, self.hidden)


def shift_text(shift_mm: Sequence[float]) -> str:
    """A shift in LPS, as its length and its parts."""
    parts = (f"{abs(mm):.1f} {letters[mm > 0]}" for mm, letters in zip(shift_mm, ("RL", "AP", "IS"), strict=True))
    return f"{math.hypot(*shift_mm):.1f} mm ({', '.join(parts)})"


def render(template: str, **values: object) -> str:
    """Fill in a template."""
    return _environment().get_template(template).render(values)


@cache
def _environment() -> jinja2.Environment:
    loader, strict = jinja2.PackageLoader(str(__package__)), jinja2.StrictUndefined
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=strict, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["png_uri"] = lambda content: f"data:image/png;base64,{b64encode(content).decode()}"
    environment.filters["css_text"] = lambda text: "".join(f"\\{ord(letter):06x}" for letter in text)
    environment.filters["shift"] = shift_text
    # The pages allow this one script, by its hash.
    script = loader.get_source(environment, "viewer.js")[0]
    script_hash = b64encode(sha256(script.encode()).digest()).decode()
    environment.globals.update(viewer_script=Markup(script), script_hash=script_hash)
    environment.globals.update(version=__version__, window_hu=WINDOW_HU, difference_colours=DIFFERENCE_COLOURS)
    return environment


def model_card(*, metadata: Mapping[str, Any], **about: Any) -> str:
    """Write the model card in Markdown, from the bundle's metadata and what else is known `about` it."""
    facts, scores = metadata["cbct2ct"], metadata["eval_metrics"]
    return render("model_card.md", meta=metadata, facts=facts, scores=scores, **about)
