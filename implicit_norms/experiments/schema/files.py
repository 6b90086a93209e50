"""Finds a config by name or path, and turns its bytes into TOML tables."""

import os
import re
import sys
import tomllib
from pathlib import Path

from implicit_norms.data.text import decode
from implicit_norms.experiments.schema.errors import (
    ConfigError,
    fail,
    show,
    shown_key,
    suggest,
)
from implicit_norms.experiments.schema.values import (
    Toml,
)

_DEEPEST = 20


def bundled_configs() -> dict[str, Path]:
    """Returns the file of each bundled config, by name."""
    package = Path(__file__).resolve().parents[2]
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
    """Returns the file's text, with plain line endings."""
    try:
        content = decode(path.read_bytes())
    except OSError as error:
        raise ConfigError(f"cannot be read: {error.strerror}") from None
    except UnicodeError:
        raise ConfigError("this is not UTF-8 text; save the file as UTF-8") from None
    return content.replace("\r\n", "\n").replace("\r", "\n")


def _check_size(value: object, key: str, depth: int) -> None:
    """Refuses what no key takes, and what could not even be shown in an error."""
    if depth > _DEEPEST:
        fail(key[:60], "is nested too deeply")
    if isinstance(value, int) and abs(value) > sys.float_info.max:
        fail(key, "this number is too large")
    if isinstance(value, dict):
        for name, entry in value.items():
            _check_size(entry, f"{key}.{shown_key(name)}".lstrip("."), depth + 1)
    if isinstance(value, list):
        for index, entry in enumerate(value, 1):
            _check_size(entry, f"{key}[{index}]" if isinstance(entry, dict) else key, depth + 1)


def parse_toml(content: str) -> Toml:
    try:
        top = tomllib.loads(content)
    except tomllib.TOMLDecodeError as error:
        message = f"not valid TOML: {error}"
        if place := re.search(r"line (\d+)", str(error)):
            line = content.split("\n")[int(place[1]) - 1]
            message += f": {line.strip()[:80]!r}"
            if re.search("[\u2018\u2019\u201c\u201d\u00a0\u2212]", line):
                message += "; replace its typographic quotes, spaces or minus signs by plain ones"
        raise ConfigError(message) from None
    except RecursionError:
        raise ConfigError("not valid TOML: a list or table is nested too deeply") from None
    except ValueError:  # Python's limit on the digits of an integer
        raise ConfigError("not valid TOML: a number is too large") from None
    _check_size(top, "", 0)
    return top
