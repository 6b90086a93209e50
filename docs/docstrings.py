"""Makes the package's plain-text docstrings read right as Markdown."""

import re
from typing import Any

import griffe

_EXAMPLE = re.compile(r"(?:^Example:\n)?^( *)>>>.*(?:\n.+)*", re.MULTILINE)
_CODE_OR_MARKUP = re.compile(r"(```.*?```|`[^`]*`)|([*\[])", re.DOTALL)
# One entry may describe several arguments, as in "b1, b2: the decays".
_SHARED_ENTRY = re.compile(r"^( +)(\w+(?:, \w+)+): (.*(?:\n\1 +\S.*)*)", re.MULTILINE)


def _one_entry_each(match: re.Match[str]) -> str:
    indent, names, description = match.groups()
    first, *others = names.split(", ")
    pointers = (f"{indent}{name}: see `{first}`." for name in others)
    return "\n".join([f"{indent}{first}: `{names}`: {description}", *pointers])


def _fenced(match: re.Match[str]) -> str:
    lines = match[0].removeprefix("Example:\n").split("\n")
    return "\n".join(["```pycon", *(line.removeprefix(match[1]) for line in lines), "```"])


class PlainText(griffe.Extension):
    """Fences the examples, splits shared entries, and keeps the stars and brackets of formulas."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring is not None:
            text = _EXAMPLE.sub(_fenced, obj.docstring.value)
            text = _SHARED_ENTRY.sub(_one_entry_each, text)
            obj.docstring.value = _CODE_OR_MARKUP.sub(lambda m: m[1] or f"\\{m[2]}", text)
