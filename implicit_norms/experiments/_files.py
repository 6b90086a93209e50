"""Finds a config by name or path, and turns its bytes into TOML tables."""

import codecs
import os
import re
import tomllib
from pathlib import Path

from implicit_norms.experiments._fields import ConfigError, Settings, show, suggest

# UTF-32 comes first because its little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def bundled_configs() -> dict[str, Path]:
    """Maps the name of each bundled config to its file."""
    package = Path(__file__).resolve().parent.parent
    # A wheel holds the configs inside the package; a checkout holds them beside it.
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def find_config(name: str | os.PathLike[str]) -> Path:
    """Returns the file at `name`, or else the bundled config of that name."""
    path, bundled = Path(name), bundled_configs()
    if os.path.exists(path) and not os.path.isdir(path):
        return path
    if str(name).removesuffix(".toml") in bundled:
        return bundled[str(name).removesuffix(".toml")]
    if os.path.isdir(path):
        raise ConfigError(f"{show(str(name))} is a folder; name a TOML file or a bundled config")
    beside = [str(file) for file in sorted(path.parent.glob("*.toml"))][:20]
    raise ConfigError(
        f"{name}: no such file or bundled config; {suggest(name, [*bundled, *beside])}"
    )


def read_text(path: Path) -> str:
    """Decodes UTF-8, or UTF-16 and UTF-32 with their byte-order mark, with any line endings."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot be read: {error.strerror}") from None
    encoding = next((name for mark, name in _MARKS.items() if raw.startswith(mark)), "utf-8-sig")
    try:
        content = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"line {line} is not UTF-8 text; save the file as UTF-8") from None
    if "\0" in content:
        raise ConfigError("this is not UTF-8 text; save the file as UTF-8")
    return content.replace("\r\n", "\n").replace("\r", "\n")


def parse_toml(content: str) -> Settings:
    try:
        return tomllib.loads(content)
    except tomllib.TOMLDecodeError as error:
        message = f"not valid TOML: {error}"
        if place := re.search(r"line (\d+)", str(error)):
            line = content.split("\n")[int(place[1]) - 1]
            message += f": {line.strip()[:80]!r}"
            if re.search("[\u2018\u2019\u201c\u201d\u00a0\u2212]", line):
                message += "; replace its typographic quotes, spaces or minus signs by plain ones"
        raise ConfigError(message) from None
