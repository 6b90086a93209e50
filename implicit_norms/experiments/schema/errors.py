"""The one-line errors of a config."""

import difflib
import json
from collections.abc import Collection
from typing import NoReturn


class ConfigError(ValueError):
    """A config or an output folder cannot be used. The one-line message says what to change."""


def show(value: object) -> str:
    """Returns a value on one line, much as TOML would write it."""
    written = json.dumps(value, default=str, ensure_ascii=False)
    return written if len(written) <= 60 else written[:57] + "..."


def fail(key: str, problem: str) -> NoReturn:
    raise ConfigError(f"{key}: {problem}")


def suggest(word: object, choices: Collection[str]) -> str:
    """Returns a phrase that names the nearest of `choices`, then all of them."""
    if not choices:
        return "there is none to choose from here"
    typed = str(word).lower()
    # Of two that are equally near, the one that is listed first.
    nearest = max(choices, key=lambda name: difflib.SequenceMatcher(None, name, typed).ratio())
    return f"the nearest is {show(nearest)} (choices: {', '.join(choices)})"


def not_a_choice(value: object, choices: Collection[str]) -> str:
    return f"{show(value)} is not a valid choice; {suggest(value, choices)}"


def require_among(value: object, choices: Collection[str], key: str) -> str:
    if not isinstance(value, str) or value not in choices:
        fail(key, not_a_choice(value, choices))
    return value


def shown_key(name: str) -> str:
    return name if name.isidentifier() else show(name)
