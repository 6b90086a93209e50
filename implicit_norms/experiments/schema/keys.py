"""The value types of a config, and their one-line errors."""

import dataclasses
import difflib
import json
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, NoReturn

import numpy as np

Settings = dict[str, Any]
# Takes a value and its dotted key; returns the value to use, or raises ConfigError.
Reader = Callable[[Any, str], Any]

REQUIRED: Any = object()
_LARGEST_INTEGER = 2**31 - 1
_LONGEST_RANGE = 10_000


class ConfigError(ValueError):
    """A config or an output folder cannot be used. The message is one line and names the mend."""


@dataclasses.dataclass(frozen=True)
class Field:
    """One key of a table. A tunable one may hold several values, which makes it a grid axis."""

    read: Reader
    default: Any = REQUIRED
    tunable: bool = False


def show(value: Any) -> str:
    """Writes a value on one line, much as TOML would."""
    written = json.dumps(value, default=str, ensure_ascii=False)
    return written if len(written) <= 60 else written[:57] + "..."


def fail(key: str, problem: str) -> NoReturn:
    raise ConfigError(f"{key}: {problem}")


def suggest(word: Any, choices: Collection[str]) -> str:
    """Names the nearest of `choices`, then all of them."""
    if not choices:
        return "there is none to choose from here"
    nearest = difflib.get_close_matches(str(word).lower(), choices, n=1, cutoff=0)[0]
    return f"the nearest is {show(nearest)} (choices: {', '.join(choices)})"


def number(
    *,
    above: float | None = None,
    least: float | None = None,
    below: float | None = None,
    most: float | None = None,
) -> Reader:
    limits = {"above": above, "at least": least, "below": below, "at most": most}
    wanted = " and ".join(f"{word} {limit}" for word, limit in limits.items() if limit is not None)

    def read(value: Any, key: str) -> float:
        if (
            type(value) not in (int, float)
            or not abs(value) < math.inf
            or (above is not None and value <= above)
            or (least is not None and value < least)
            or (below is not None and value >= below)
            or (most is not None and value > most)
        ):
            fail(key, f"expected a number {wanted}".rstrip() + f", got {show(value)}")
        return float(value)

    return read


def integer(least: int) -> Reader:
    def read(value: Any, key: str) -> int:
        # TOML reads 1e4 as a float.
        whole = type(value) is int or (type(value) is float and value.is_integer())
        if not whole or value < least:
            fail(key, f"expected a whole number of at least {least}, got {show(value)}")
        if value > _LARGEST_INTEGER:
            fail(key, f"expected at most {_LARGEST_INTEGER}, got {show(value)}")
        return int(value)

    return read


def boolean(value: Any, key: str) -> bool:
    if not isinstance(value, bool):
        fail(key, f"expected true or false, without quotes, got {show(value)}")
    return value


def text(value: Any, key: str) -> str:
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        fail(key, f"expected some text in quotes, got {show(value)}")
    return value


def case_name(value: Any, key: str) -> Any:
    """Text, or a number that a figure can put on an axis."""
    if not isinstance(value, str):
        number()(value, key)
        return value
    return text(value, key)


def choice(choices: Collection[str]) -> Reader:
    def read(value: Any, key: str) -> str:
        if not isinstance(value, str) or value not in choices:
            fail(key, f"{show(value)} is not a valid choice; {suggest(value, choices)}")
        return value

    return read


def several(item: Reader, *, empty: bool = False, distinct: bool = True) -> Reader:
    def read(value: Any, key: str) -> tuple[Any, ...]:
        if not isinstance(value, list):
            fail(key, f"expected a list in square brackets, got {show(value)}")
        if not value and not empty:
            fail(key, "the list is empty; give at least one value")
        items = tuple(item(entry, key) for entry in value)
        if distinct and len(set(items)) < len(items):
            fail(key, f"{show(next(v for v in items if items.count(v) > 1))} is listed twice")
        return items

    return read


def one_or_several(item: Reader, entry: Reader) -> Reader:
    return lambda value, key: (several(entry) if isinstance(value, list) else item)(value, key)


def axis_values(item: Reader, value: Any, key: str) -> tuple[Any, ...]:
    """Reads a list, or a geometric range such as { from = 0.01, to = 10, count = 4 }."""
    if isinstance(value, dict):
        ends = Field(number(above=0))
        span = read_table(value, key, {"from": ends, "to": ends, "count": Field(integer(2))})
        if span["count"] > _LONGEST_RANGE:
            fail(f"{key}.count", f"expected at most {_LONGEST_RANGE}, got {span['count']}")
        # Rounded, so that 0.1 in a range and 0.1 in a list are the same coordinate.
        value = [float(f"{v:.6g}") for v in np.geomspace(span["from"], span["to"], span["count"])]
    values = several(item)(value, key)
    if any(isinstance(entry, str) for entry in values):
        fail(key, f"a list of values may hold only numbers, got {show(value)}")
    return values


def table(value: Any, key: str) -> Settings:
    if not isinstance(value, dict):
        fail(key, f"expected a table, written [{key}], got {show(value)}")
    return value


def tables(value: Any, key: str) -> list[Settings]:
    if not isinstance(value, list) or not all(isinstance(entry, dict) for entry in value):
        fail(key, f"expected tables, each written [[{key}]] with double brackets")
    return value


def read_table(
    given: Settings, key: str, fields: Mapping[str, Field], shared: Collection[str] = ()
) -> Settings:
    """Checks a table and fills in defaults. Tunable keys left to `shared` axes stay absent."""
    prefix = f"{key}." if key else ""
    for name in given:
        if name not in fields:
            shown = name if name.isidentifier() else show(name)
            fail(prefix + shown, f"unknown key; {suggest(name, fields)}")
    settings = {}
    for name, field in fields.items():
        if name in given and field.tunable and isinstance(given[name], list | dict):
            settings[name] = axis_values(field.read, given[name], prefix + name)
        elif name in given:
            settings[name] = field.read(given[name], prefix + name)
        elif field.tunable and name in shared:
            continue
        elif field.default is REQUIRED:
            fail(prefix + name, "missing; set it" + (" here or in [grid]" if field.tunable else ""))
        else:
            settings[name] = field.default
    return settings


def read_selector(
    given: Settings, key: str, name: str, choices: Collection[str], others: Collection[str]
) -> str:
    """Reads the key that decides which other keys a table may have."""
    if name not in given:
        unknown = [word for word in given if word not in others]
        for word in difflib.get_close_matches(name, unknown, n=1):
            fail(f"{key}.{word}", f"unknown key; the nearest is {show(name)}")
        fail(f"{key}.{name}", f"missing; choose from {', '.join(choices)}")
    return choice(choices)(given[name], f"{key}.{name}")
