"""Turns the bytes of a table or a config into text."""

import math

import charset_normalizer

# In order of preference.
_ENCODINGS = ["utf_8", "utf_32", "utf_16", "utf_16_le", "utf_16_be", "cp1252"]


def decode(data: bytes, encoding: str | None = None) -> str:
    """Raises UnicodeError unless `data` is text in `encoding`, or else in a usual encoding."""
    if encoding:
        texts = [data.decode(encoding)]
    else:
        # The library's own ranking takes a short table with a "µ" for Chinese in UTF-16.
        found = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf)
        texts = [str(match) for match in sorted(found, key=lambda m: _ENCODINGS.index(m.encoding))]
    # A wrong width or byte order loses the line breaks.
    text = max((text for text in texts if "\0" not in text), key=_line_breaks, default=None)
    if text is None or (b"\n" in data and not _line_breaks(text)):
        raise UnicodeError("this is not text")
    return text.replace("\ufeff", "").rstrip("\x1a")


def _line_breaks(text: str) -> int:
    return text.count("\n") + text.count("\r")
