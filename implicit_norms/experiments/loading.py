"""From a name or a path to a checked config, with its cases, its quick size and its claims.

A case, like [quick], is a set of keys that replace those of the config's own tables. They are
applied to the parsed TOML, before any table is read, and the outcome is read as a config of its
own. So a case may change any key, even the `source` that decides which other keys exist, and needs
no checks besides those of every config, and that the cases fit into one dataset.

A case whose published data set is missing is set aside with the reason, and is no error: the other
cases still run, and the claims about it are marked as skipped.
"""

import dataclasses
import os
import re
import sys
import tomllib
from pathlib import Path

from implicit_norms.data.text import decode
from implicit_norms.experiments.building.sampling import MissingData
from implicit_norms.experiments.building.sources import SOURCES
from implicit_norms.experiments.claims.verdicts import check_claims
from implicit_norms.experiments.schema.config import Config, read_config
from implicit_norms.experiments.schema.consistency import check_config, check_figures
from implicit_norms.experiments.schema.keys import (
    CaseName,
    ConfigError,
    Keys,
    Several,
    Subtable,
    Subtables,
    Toml,
    fail,
    show,
    shown_key,
    suggest,
)

_DEEPEST = 20


def bundled_configs() -> dict[str, Path]:
    """Returns the file of each bundled config, by name. `reproduce` runs them in this order."""
    package = Path(__file__).resolve().parents[1]
    # A wheel holds the configs inside the package; a checkout holds them beside it.
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def _find_config(name: str | os.PathLike[str]) -> Path:
    """Returns the file at `name`, or else the bundled config of that name.

    A folder does not hide a bundled config, since results are often kept in one of the same name.
    """
    path, bundled = Path(name), bundled_configs()
    if os.path.exists(path) and not os.path.isdir(path):
        return path
    if str(name).removesuffix(".toml") in bundled:
        return bundled[str(name).removesuffix(".toml")]
    if os.path.isdir(path):
        raise ConfigError(f"{show(str(name))} is a folder; name a TOML file or a bundled config")
    beside = [str(file) for file in sorted(path.parent.glob("*.toml"))][:20]
    advice = suggest(name, [*bundled, *beside])
    raise ConfigError(f"{name}: no such file or bundled config; {advice}")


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
    """Refuses what no key takes, and what could not even be shown in an error.

    TOML allows integers of any length and tables of any depth. The one overflows a float, and the
    other Python's stack, and neither may end in a traceback.
    """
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
    """Returns the tables of a text. An error quotes the line, and points out pasted typography."""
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


# Cases share one dataset, so they must agree on its other dimensions and variables.
_SHARED_TRAINING = ("steps", "seeds", "metrics", "record", "spacing", "select_by", "compare")


class _Tables(Keys):
    """The tables in which a case, or [quick], may replace keys."""

    data: Subtable = {}
    features: Subtable = {}
    network: Subtable = {}
    training: Subtable = {}
    grid: Subtable = {}
    trials: Subtable = {}


class _Changes(_Tables):
    """Keys that replace those of the config's own tables."""

    optimizers: Subtable = {}


class _Case(_Changes):
    name: CaseName


class _Quick(_Changes):
    """The keys of [quick]. It applies after a case's own changes, and `cases` keeps only those."""

    cases: Several[CaseName] = ()


class _Outline(_Tables):
    """What must have the right form before any table can be changed."""

    optimizers: Subtables = []
    cases: Subtables = []
    quick: Subtable = {}


def _changed(top: Toml, changes: _Changes, key: str) -> Toml:
    """Returns the tables with `changes`. An optimizer's key changes only where it is set."""
    top = dict(top)
    for name in _Tables.model_fields:
        if getattr(changes, name):
            top[name] = top.get(name, {}) | getattr(changes, name)
    for name, value in changes.optimizers.items():
        entries = top.get("optimizers", [])
        if not any(name in entry for entry in entries):
            fail(f"{key}.optimizers.{name}", "no optimizer sets this key, so nothing would change")
        top["optimizers"] = [entry | {name: value} if name in entry else entry for entry in entries]
    return top


def _lacks_folder(top: Toml) -> bool:
    """Whether the source is a published data set, and the config does not say where it is."""
    data = top.get("data", {})
    source = SOURCES.get(str(data.get("source")))
    return source is not None and "folder" in source.model_fields and "folder" not in data


def _read(top: Toml, content: str, name: str, folder: Path | None) -> Config:
    """Returns one case, checked on its own."""
    if folder is not None and _lacks_folder(top):
        top = top | {"data": top["data"] | {"folder": str(folder)}}
    config = read_config(top, content, name)
    check_config(config)
    return config


def _read_cases(given: list[Toml]) -> dict[CaseName, _Case]:
    """Returns the [[cases]] by name. The names become the coordinates of one dimension."""
    cases: dict[CaseName, _Case] = {}
    for index, entry in enumerate(given, 1):
        key = f"cases[{index}]"
        case = _Case.read(entry, key)
        if case.name in cases:
            fail(f"{key}.name", f"{show(case.name)} is taken; give each case its own name")
        if len({isinstance(name, str) for name in (*cases, case.name)}) > 1:
            fail(f"{key}.name", "the names of cases must be all numbers or all text")
        for name in set(case.training) & set(_SHARED_TRAINING):
            fail(f"{key}.training.{name}", "all cases share this key; set it in [training]")
        if case.trials or "prune" in case.training:
            place = "trials" if case.trials else "training.prune"
            fail(f"{key}.{place}", "all cases share one search; set this outside [[cases]]")
        cases[case.name] = case
    return cases


def parse_config(
    content: str, name: str, *, quick: bool = False, folder: Path | None = None
) -> Config:
    """Returns the checked config of a text.

    Args:
        content: the TOML.
        name: the config's title, unless it has one.
        quick: apply its [quick] table.
        folder: holds the published data sets that name no folder of their own.

    Raises:
        ConfigError: for the first mistake. The data are opened, to check the sizes of the splits
            and the classes, but nothing is trained.
    """
    top = parse_toml(content)
    outline = _Outline.read({n: v for n, v in top.items() if n in _Outline.model_fields}, "")
    smaller, cases = _Quick.read(outline.quick, "quick"), _read_cases(outline.cases)
    for label in smaller.cases:
        if label not in cases:
            fail("quick.cases", f"{show(label)} is no case; {suggest(label, cases)}")
    dropped = [label for label in cases if quick and label not in (smaller.cases or cases)]

    def sized(top: Toml) -> Toml:
        return _changed(top, smaller, "quick") if quick else top

    present: dict[CaseName, Config] = {}
    absent: dict[CaseName, str] = {}
    for index, (label, case) in enumerate(cases.items(), 1):
        if label in dropped:
            continue
        own = sized(_changed(top, case, f"cases[{index}]"))
        if folder is None and _lacks_folder(own):
            absent[label] = f"{own['data']['source']} is absent; name its folder with --data"
            continue
        try:
            present[label] = _read(own, content, name, folder)
        except MissingData as error:
            absent[label] = str(error).removeprefix("data.folder: ")
        except ConfigError as error:
            raise ConfigError(f"{error} (in the case {show(label)})") from None
    if cases and not present:
        fail("cases", f"none can run: {next(iter(absent.values()))}")
    first = next(iter(present.values())) if cases else _read(sized(top), content, name, folder)
    for label, other in present.items():
        if list(other.optimizers) != list(first.optimizers):
            fail("cases", f"{show(label)} renames an optimizer; give each optimizer a name")
        if set(other.grid) != set(first.grid):
            fail("cases", f"{show(label)} has the axes {[*other.grid]}, the first {[*first.grid]}")
    config = dataclasses.replace(first, cases=present, absent=absent, dropped=dropped, quick=quick)
    check_figures(config)
    check_claims(config)
    return config


def load_config(
    name: str | os.PathLike[str], *, quick: bool = False, folder: Path | None = None
) -> Config:
    """Returns the checked config at a path, or the bundled one of that name."""
    path = _find_config(name)
    try:
        return parse_config(read_text(path), path.stem, quick=quick, folder=folder)
    except ConfigError as error:
        raise ConfigError(f"{name}: {error}") from None
