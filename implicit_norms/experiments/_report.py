"""One HTML page that needs no other file and no network."""

import base64
import re
from collections.abc import Iterable, Mapping
from html import escape
from typing import Any

from implicit_norms.experiments._config import Config
from implicit_norms.experiments._figures import Image
from implicit_norms.experiments._output import SIGNATURE
from implicit_norms.experiments._summary import Summary

_QUARTILES = re.compile(r" (\[[-+.e\d]+, [-+.e\d]+\])$")
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1a1a1a; background: #fff;
  max-width: 68rem; margin: 2rem auto; padding: 0 1rem; }
h1 { line-height: 1.2; }
h1, p { overflow-wrap: anywhere; }
.scroll, pre { overflow-x: auto; }
.note { color: #555; font-size: 0.9rem; }
table { border-collapse: collapse; font-size: 0.875rem; font-variant-numeric: tabular-nums; }
th, td { padding: 0.35rem 0.6rem; text-align: left; border-bottom: 1px solid #ddd; }
td { white-space: nowrap; vertical-align: top; }
small { display: block; color: #555; }
th { border-bottom: 2px solid #888; vertical-align: bottom; }
img { display: block; width: 100%; max-width: 54rem; margin: 1.5rem 0; }
pre { background: #f5f5f5; padding: 1rem; font-size: 0.85rem; }
"""


def _row(cells: Iterable[str], tag: str) -> str:
    # Quartiles go under their median, which keeps the table within the page.
    cells = (_QUARTILES.sub(r" <small>\1</small>", escape(cell)) for cell in cells)
    return "<tr>" + "".join(f"<{tag}>{cell}</{tag}>" for cell in cells) + "</tr>"


def _image(image: Image) -> str:
    data = base64.b64encode(image.png).decode()
    return f'<img alt="{escape(image.title)}" src="data:image/png;base64,{data}">'


def render_report(
    config: Config, summary: Summary, images: Iterable[Image], versions: Mapping[str, Any]
) -> str:
    """Returns the page. All text from the config is escaped."""
    figures = [_image(image) for image in images]
    software = ", ".join(f"{name} {version}" for name, version in versions.items())
    lines = [
        '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">',
        f'<meta name="generator" content="{SIGNATURE}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{escape(config.title)}</title>\n<style>{_STYLE}</style>\n</head>\n<body>",
        f"<h1>{escape(config.title)}</h1>",
        *(f"<p>{escape(part)}</p>" for part in config.description.split("\n\n") if part),
        '<h2>Results</h2>\n<div class="scroll"><table>',
        _row((name.replace("_", " ") for name in summary.header), "th"),
        *(_row(row, "td") for row in summary.rows),
        f'</table></div>\n<p class="note">{escape(summary.caption)}</p>',
        *(["<h2>Figures</h2>", *figures] if figures else []),
        f"<h2>Config</h2>\n<pre>{escape(config.text)}</pre>",
        f'<p class="note">Made with {escape(software)}.</p>\n</body>\n</html>\n',
    ]
    return "\n".join(lines)
