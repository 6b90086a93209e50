"""HTML from the templates beside this file. Every value is escaped.

Each page extends `page.html`, which holds the style and names the program that wrote it, and
`parts.html` has the pieces that pages share. A value that a template lacks is an error, not a
blank.
"""

import base64
from typing import NamedTuple

import jinja2

REPORT = "report.html"
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("implicit_norms.reports"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


class Image(NamedTuple):
    """A figure that goes inside a page, so that the page needs no other file."""

    title: str
    content: bytes
    media_type: str = "image/png"

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{base64.b64encode(self.content).decode()}"


def render_page(template: str, **values: object) -> str:
    return _TEMPLATES.get_template(template).render(values) + "\n"
