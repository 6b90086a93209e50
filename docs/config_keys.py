"""The manual's tables of config keys, made from the schema. MkDocs puts them into configs.md.

Names, defaults and what may be an axis come from the classes' fields, and the words from their
docstrings. Run this file to print the tables.
"""

import inspect
import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping

from implicit_norms.experiments.building import (
    assembly,
    geometry,
    networks,
    optimizers,
    sampling,
    schedules,
    sources,
    teachers,
)
from implicit_norms.experiments.claims import verdicts
from implicit_norms.experiments.schema import config, figure_keys, search
from implicit_norms.experiments.schema.keys import Keys

MARKER = "<!-- the tables of keys -->"
_ENTRY = re.compile(r"^ {4}(\w+(?:, \w+)*): (.*)", re.MULTILINE)
# Their defaults are not the fields' own, but are filled in when a config is read.
_FILLED_IN = (
    (schedules.Schedule, "steps"),
    (figure_keys.Sensitivity, "axis"),
    (config.Features, "kind"),
)


def meaning(table: type[Keys], key: str) -> str:
    """The entry under `Keys:` in the docstring of the class, or of its nearest base with one."""
    for base in table.__mro__:
        section = inspect.cleandoc(base.__doc__ or "").partition("\nKeys:\n")[2]
        for names, text in _ENTRY.findall(re.sub(r"\n {8}", " ", section)):
            if key in names.split(", "):
                return text
    raise LookupError(f"The docstring of {table.__name__} does not describe its key {key}.")


def _summary(table: type[Keys]) -> str:
    return " ".join((inspect.getdoc(table) or "").partition("\n\n")[0].split())


def _written(table: type[Keys], key: str) -> str:
    """A key with its default, as TOML would write it."""
    field = table.model_fields[key]
    if (table, key) in _FILLED_IN or field.default in (None, (), "", {}, []):
        text = f"`{key}`"
    elif field.is_required():
        text = f"**`{key}`**"
    else:
        text = f"`{key} = {json.dumps(field.default)}`"
    return text + " †" * (key in table.tunable())


def _grid(heads: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    """A Markdown table. Bars and stars outside code are a formula's, not markup."""

    def plain(cell: str) -> str:
        return re.sub(r"(\*{0,2}`[^`]*`\*{0,2})|([|*])", lambda m: m[1] or f"\\{m[2]}", cell)

    lines = [list(heads), ["---" for _ in heads], *rows]
    return "\n".join(f"| {' | '.join(map(plain, line))} |" for line in lines)


def _meanings(keys: Iterable[tuple[str, str]]) -> str:
    """Keys that mean the same share a row."""
    shared: dict[str, dict[str, None]] = {}
    for key, text in keys:
        shared.setdefault(text, {})[key] = None
    return _grid(("Key", "Meaning"), ((", ".join(names), text) for text, names in shared.items()))


def _own(title: str, table: type[Keys], *, introduced: bool = True) -> Iterator[str]:
    yield f"### {title}"
    if introduced:
        yield _summary(table)
    yield _meanings((_written(table, key), meaning(table, key)) for key in table.model_fields)


def _choices(
    selector: str, tables: Mapping[str, type[Keys]], common: Collection[str] = ()
) -> Iterator[str]:
    """Each value of a key that brings further keys with it, and then what those mean."""
    further = {
        table: [k for k in table.model_fields if k not in common] for table in tables.values()
    }
    rows = (
        (
            ", ".join(f"`{name}`" for name in tables if tables[name] is table),
            _summary(table),
            ", ".join(_written(table, key) for key in keys),
        )
        for table, keys in further.items()
    )
    yield _grid((f"`{selector}`", "What it is", "Further keys"), rows)
    yield _meanings((f"`{k}`", meaning(table, k)) for table, keys in further.items() for k in keys)


def _parts() -> Iterator[str]:
    yield from _own("The file", config.Top)
    yield from _own("`[data]`", sampling.DataSource)
    yield from _choices("source", sources.SOURCES, sampling.DataSource.model_fields)
    yield from _choices("teacher", teachers.TEACHERS)
    yield from _own("`[features]`", config.Features)
    with_keys = {
        name: keys for name, keys in config.FEATURES.items() if keys is not config.Features
    }
    yield from _choices("kind", with_keys, config.Features.model_fields)
    yield from _own("`[network]`", networks.Architecture)
    yield from _own("`[training]`", config.Training)
    yield from _own("`training.prune`", search.Prune)
    yield from _own("`[trials]`", search.Sampling)
    yield from _own("`[[optimizers]]`", optimizers.Rated, introduced=False)
    yield from _choices("kind", optimizers.KINDS, optimizers.Rated.model_fields)
    linear = [f"`{name}`" for name, kind in optimizers.KINDS.items() if kind.needs_linear_problem]
    yield f"These need a linear model: {', '.join(linear)}."
    yield from _own("With a ball", assembly.BallKeys)
    yield from _own("With a switch", assembly.SwitchKeys)
    yield "### Preconditioners"
    yield from _choices("preconditioner", geometry.PRECONDITIONERS)
    known = [
        f"`{name}`"
        for name, keys in geometry.PRECONDITIONERS.items()
        if issubclass(keys, geometry.FromPopulation)
    ]
    yield f"These need the squared loss on raw synthetic data: {', '.join(known)}."
    yield "### Potentials"
    yield from _choices("potential", geometry.POTENTIALS)
    yield from _own("Schedules", schedules.Schedule, introduced=False)
    yield from _choices("kind", schedules.SCHEDULES, schedules.Schedule.model_fields)
    yield from _own("`[[figures]]`", figure_keys.FigureKeys, introduced=False)
    yield from _choices("kind", figure_keys.FIGURES, figure_keys.FigureKeys.model_fields)
    yield from _own("`[[claims]]`", verdicts.Claim)


def tables() -> str:
    return "\n\n".join(_parts())


def on_page_markdown(markdown: str, **_: object) -> str:
    """The hook that MkDocs calls with each page."""
    return markdown.replace(MARKER, tables()) if MARKER in markdown else markdown


if __name__ == "__main__":
    print(tables())
