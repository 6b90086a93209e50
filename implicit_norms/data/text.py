"""From a file's bytes to its content: unpacking, and decoding as text.

Both go by the content and never by the name, since a browser may unpack a download and keep its
suffix. Tables, published data sets and configs all come through here.
"""

import io
import re

# Only these are tried. Among all code pages, a short table with one accent could be in any.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")


def unpacked(data: bytes, limit: int = -1) -> bytes:
    """Returns at most `limit` bytes of what `data` holds in gzip, bzip2 or xz, or else of itself.

    Raises EOFError for an archive that is damaged or cut short.
    """
    import xopen

    try:
        with xopen.xopen(io.BytesIO(data), "rb", threads=0) as file:
            return file.read(limit)
    except Exception as error:  # each decompressor has a class of its own
        raise EOFError(str(error)) from error


def decode(data: bytes, encoding: str | None = None) -> str:
    """Raises UnicodeError unless `data` is text in `encoding`, or else in a usual encoding."""
    import chardet

    if not encoding:
        # All of it is read, since the only accent may be in the last row.
        found = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS)
        # A few control characters, such as DOS's end mark, make chardet call a short file binary.
        encoding = found["encoding"] or "cp1252"
    text = data.decode(encoding)
    # Nearly any bytes decode as UTF-16, but text in another encoding then loses its line breaks.
    if "\0" in text or (b"\n" in data and not re.search(r"[\r\n]", text)):
        raise UnicodeError("this is not text")
    return text.replace("\ufeff", "").rstrip("\x1a")
