"""Self-contained HTML from the templates. Every value is escaped, and pictures are embedded."""

from base64 import b64encode
from functools import cache

import jinja2

from cbct2ct import __version__
from cbct2ct.report.pictures import DIFFERENCE_COLOURS, WINDOW_HU


def render(template: str, **values: object) -> str:
    return _environment().get_template(template).render(values)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("cbct2ct.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["png_uri"] = lambda png: "data:image/png;base64," + b64encode(png).decode("ascii")
    environment.globals.update(version=__version__, window_hu=WINDOW_HU, difference_colours=DIFFERENCE_COLOURS)
    return environment
