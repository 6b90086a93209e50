"""The vocabulary of a config: its errors, the types of its values, and its tables.

A table is a frozen pydantic model, a subclass of `Keys`, and reads much as its documentation does:

  class Example(Keys):
      steps: Count                       # required
      damping: Tunable[Positive] = 1.0   # a number, or several, which make it an axis

The manual's tables are made from these classes, by `docs/config_keys.py`: the first paragraph of a
docstring says what the table is, and its section `Keys:` what each key means.

pydantic does the checking, but its messages speak of Python, and list every branch of a union. So
each type here words its own error in TOML's terms, and `Keys.read` keeps the first one, behind the
path of its key. The types are strict: "20" and true are no numbers.

A table goes through two states. As read, a `Tunable` key may hold a tuple, which `Keys.axes` hands
to the grid of a sweep. Inside the sweep, `with_axes` replaces each tuple by one value, usually a
tracer, and only then is anything built. So code that builds may treat such a key as a number, but
must not branch on it.
"""

import difflib
import functools
import inspect
import json
from collections.abc import Callable, Collection
from typing import Annotated, Any, NoReturn, Self, TypeAlias, TypeVar

import numpy as np
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    StrictBool,
    TypeAdapter,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)


class ConfigError(ValueError):
    """A config or an output folder cannot be used. The one-line message says what to change."""


def show(value: object) -> str:
    """Returns a value on one line, much as TOML would write it."""
    written = json.dumps(value, default=str, ensure_ascii=False)
    return written if len(written) <= 60 else written[:57] + "..."


def fail(key: str, problem: str) -> NoReturn:
    """Raises the ConfigError of the key at this path, such as `optimizers[2].momentum`."""
    raise ConfigError(f"{key}: {problem}")


def suggest(word: object, choices: Collection[object]) -> str:
    """Returns a phrase that names the nearest of `choices`, then all of them."""
    if not choices:
        return "there is none to choose from here"
    typed, names = str(word).lower(), list(map(str, choices))
    # Of two that are equally near, the one that is listed first.
    nearest = max(names, key=lambda name: difflib.SequenceMatcher(None, name, typed).ratio())
    return f"the nearest is {show(nearest)} (choices: {', '.join(names)})"


def _not_a_choice(value: object, choices: Collection[str]) -> str:
    return f"{show(value)} is not a valid choice; {suggest(value, choices)}"


def require_among(value: object, choices: Collection[str], key: str) -> str:
    """Returns `value`, for choices that are known only once other tables have been read."""
    if not isinstance(value, str) or value not in choices:
        fail(key, _not_a_choice(value, choices))
    return value


def shown_key(name: str) -> str:
    """Returns a user's key for an error: in quotes if it has spaces, dots or line breaks."""
    return name if name.isidentifier() else show(name)


_T = TypeVar("_T")
_LARGEST_INTEGER = 2**31 - 1
# A table as the TOML parser returns it, before any check.
Toml: TypeAlias = dict[str, Any]


def expecting(wanted: str) -> WrapValidator:
    """Returns a validator that replaces the errors of those before it by one phrase."""

    def validate(value: object, check: ValidatorFunctionWrapHandler) -> object:
        try:
            return check(value)
        except ValidationError:
            raise ValueError(f"expected {wanted}, got {show(value)}") from None

    return WrapValidator(validate)


def choice(choices: Collection[str], also: Callable[[str], object] | None = None) -> PlainValidator:
    """Returns a validator for one of `choices`, as they are when a config is read.

    `also` admits names that cannot all be listed, such as those of the norms `l<p>`.
    """

    def validate(value: object) -> str:
        if not isinstance(value, str) or not (value in choices or (also and also(value))):
            raise ValueError(_not_a_choice(value, choices))
        return value

    return PlainValidator(validate)


def by_type(kind: type, then: object, otherwise: object) -> PlainValidator:
    """Returns a union that reports only the error of the branch that the value's type selects.

    `by_type(list, Several[Whole], Count)` takes a list of whole numbers, or a count. The type must
    match exactly, so that true is not taken for an int.
    """

    @functools.cache
    def branch(is_kind: bool) -> TypeAdapter[object]:
        return TypeAdapter(then if is_kind else otherwise)  # type: ignore[arg-type]

    return PlainValidator(lambda value: branch(type(value) is kind).validate_python(value))


def word_or(word: str, number: object) -> PlainValidator:
    """Returns a validator for a number of that type, or one word that stands for a number."""
    return by_type(str, Annotated[str, choice((word,))], number)


_Finite = Annotated[float, Field(strict=True, allow_inf_nan=False)]
Number = Annotated[_Finite, expecting("a number")]
Positive = Annotated[_Finite, Field(gt=0), expecting("a number above 0")]
NonNegative = Annotated[_Finite, Field(ge=0), expecting("a number at least 0")]
AtLeastOne = Annotated[_Finite, Field(ge=1), expecting("a number at least 1")]
AboveOne = Annotated[_Finite, Field(gt=1), expecting("a number above 1")]
Share = Annotated[_Finite, Field(ge=0, le=1), expecting("a number at least 0 and at most 1")]
BelowOne = Annotated[_Finite, Field(ge=0, lt=1), expecting("a number at least 0 and below 1")]


def _as_integer(value: object) -> object:
    # TOML reads 1e4 as a float.
    return int(value) if isinstance(value, float) and value.is_integer() else value


def at_most(limit: int) -> AfterValidator:
    def validate(value: int) -> int:
        if value > limit:
            raise ValueError(f"expected at most {limit}, got {show(value)}")
        return value

    return AfterValidator(validate)


def at_least(limit: int) -> PlainValidator:
    """Returns a validator for a whole number from `limit` on, which an int32 holds."""
    whole: TypeAdapter[int] = TypeAdapter(
        Annotated[
            int,
            Field(strict=True, ge=limit),
            BeforeValidator(_as_integer),
            expecting(f"a whole number of at least {limit}"),
            at_most(_LARGEST_INTEGER),
        ]
    )
    return PlainValidator(lambda value: whole.validate_python(value))


Whole = Annotated[int, at_least(0)]
Count = Annotated[int, at_least(1)]
Boolean = Annotated[StrictBool, expecting("true or false, without quotes")]
Text = Annotated[
    str, Field(strict=True, pattern=r"^\s*[^\s\x00][^\x00]*$"), expecting("some text in quotes")
]
# A column or a class, by its name or its number.
Label = Annotated[str | int, by_type(int, int, Text)]
_Int64 = Annotated[int, Field(gt=-(2**63), lt=2**63), expecting("a smaller number")]
# Text, or a number that a figure can put on an axis.
CaseName = Annotated[
    str | float, by_type(str, Text, Annotated[float, by_type(int, _Int64, Number)])
]


def _is_list(value: object) -> object:
    if not isinstance(value, list):
        raise ValueError(f"expected a list in square brackets, got {show(value)}")
    return value


def _not_empty(items: tuple[_T, ...]) -> tuple[_T, ...]:
    if not items:
        raise ValueError("the list is empty; give at least one value")
    return items


def _distinct(items: tuple[_T, ...]) -> tuple[_T, ...]:
    if len(set(items)) < len(items):
        raise ValueError(f"{show(next(v for v in items if items.count(v) > 1))} is listed twice")
    return items


Listed = Annotated[tuple[_T, ...], BeforeValidator(_is_list)]
NonEmpty = Annotated[Listed[_T], AfterValidator(_not_empty)]
Distinct = Annotated[Listed[_T], AfterValidator(_distinct)]
Several = Annotated[NonEmpty[_T], AfterValidator(_distinct)]
OneOrSeveral = Annotated[
    Several[_T], BeforeValidator(lambda value: value if isinstance(value, list) else [value])
]


def _is_tables(value: object) -> object:
    if not isinstance(value, list) or not all(isinstance(entry, dict) for entry in value):
        raise ValueError("expected tables, each with its name in double brackets")
    return value


Subtable = Annotated[Toml, expecting("a table, with its name in square brackets")]
Subtables = Annotated[list[Toml], PlainValidator(_is_tables)]


_LONGEST_RANGE = 10_000


class TrialColumn(list[object]):
    """An axis that comes from [trials]. Unlike one of [grid], it may repeat a value."""


class _KeyMistake(ValueError):
    """What a table's validator raises to blame one of its keys."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(problem)
        self.name = name


class Keys(BaseModel):
    """One checked table. A `Tunable` key that is an axis holds a tuple, until `at` picks one.

    Validators are built on first use, since a config needs only a few of the many tables.
    """

    model_config = ConfigDict(frozen=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _only_known_keys(cls, given: object) -> object:
        """Runs before the fields, so that a misspelt key is not reported as a missing one."""
        if not isinstance(given, dict):
            raise ValueError(f"expected a table, got {show(given)}")
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for name in given:
            if name not in known:
                raise _KeyMistake(shown_key(name), f"unknown key; {suggest(name, known)}")
        return given

    @classmethod
    def tunable(cls) -> list[str]:
        """The keys that may take several values."""
        return [name for name, field in cls.model_fields.items() if _AXIS in field.metadata]

    @classmethod
    def read(cls, given: Toml, key: str, grid: Toml | None = None) -> Self:
        """Returns the checked table.

        Args:
            given: the table as TOML gives it.
            key: its path, such as `optimizers[2]`, with which an error starts.
            grid: the shared axes. A tunable key that the table lacks comes from there, and is
                checked by this table's own type. An error is blamed on [grid] or [trials].
        """
        shared = {n: v for n, v in (grid or {}).items() if n in cls.tunable() and n not in given}
        for name, values in shared.items():
            if not isinstance(values, list | dict):
                fail(f"grid.{name}", f"expected a list in square brackets, got {show(values)}")
        try:
            return cls.model_validate(given | shared)
        except ValidationError as error:
            path, problem = cls._first_mistake(error)
        if path and path[0] in shared:
            key = "trials" if isinstance(shared[path[0]], TrialColumn) else "grid"
        fail(".".join(filter(None, [key, *path])), problem)

    @classmethod
    def _first_mistake(cls, error: ValidationError) -> tuple[list[str], str]:
        """The path and the text of the first error. Later ones are often its consequences."""
        first = error.errors()[0]
        path = [shown_key(part) for part in first["loc"] if isinstance(part, str)]
        cause = first.get("ctx", {}).get("error", first["msg"])
        if isinstance(cause, _KeyMistake):
            path.append(cause.name)
        if first["type"] == "missing":
            cause = "missing; set it" + (" here or in [grid]" if path[-1] in cls.tunable() else "")
        if first["type"] == "dict_type":
            cause = f"expected a table, got {show(first['input'])}"
        return path, str(cause)

    @property
    def axes(self) -> dict[str, tuple[float, ...]]:
        """The keys that take several values."""
        values = {name: getattr(self, name) for name in self.tunable()}
        return {name: value for name, value in values.items() if isinstance(value, tuple)}

    def at(self, **values: object) -> Self:
        """Returns a copy with these values, which may be traced, and so are not checked.

        pydantic counts them as set afterwards, as if the config had given them.
        """
        return self.model_copy(update=values)


class _Range(Keys):
    """Values that are evenly spaced on a logarithmic scale, with both ends included."""

    start: Positive = Field(alias="from")
    to: Positive
    count: Annotated[int, at_least(2), at_most(_LONGEST_RANGE)]


def _one_or_an_axis(value: object, check: ValidatorFunctionWrapHandler) -> object:
    """Applies a key's own check to its value, or to each of its values."""
    if isinstance(value, dict):
        span = _Range.model_validate(value)
        # Rounded, so that 0.1 in a range and 0.1 in a list are the same coordinate.
        value = [float(f"{v:.6g}") for v in np.geomspace(span.start, span.to, span.count)]
    if not isinstance(value, list):
        return check(value)
    values = tuple(map(check, value))
    if any(isinstance(entry, str) for entry in values):
        raise ValueError(f"a list of values may hold only numbers, got {show(values)}")
    return values if isinstance(value, TrialColumn) else _distinct(_not_empty(values))


_AXIS = WrapValidator(_one_or_an_axis)
# A value; or a list, or a geometric range such as { from = 0.01, to = 10, count = 4 }.
Tunable = Annotated[_T, _AXIS]


@functools.cache
def combined(main: type[Keys], *more: type[Keys]) -> Any:
    """Returns a table with the keys and methods of all these, in their order.

    This is how one key brings others with it: `preconditioner = "learned"` adds that
    preconditioner's class to the optimizer's. The table stays flat for the user, an unknown key is
    compared with just those that apply, and `isinstance` tells which parts it has.
    """
    # pydantic gathers fields from the last base to the first.
    return type(main.__name__, (*reversed(more), main), {"__module__": __name__}) if more else main


def read_selector(
    given: Toml, key: str, name: str, choices: Collection[str], others: Collection[str]
) -> str:
    """Returns the value of the key that decides which other keys a table may have.

    It is read before the table's class is known, so a misspelling is looked for here, among the
    keys that are not in `others`.
    """
    if name not in given:
        unknown = [word for word in given if word not in others]
        for word in difflib.get_close_matches(name, unknown, n=1):
            fail(f"{key}.{shown_key(word)}", f"unknown key; the nearest is {show(name)}")
        fail(f"{key}.{name}", f"missing; choose from {', '.join(choices)}")
    return require_among(given[name], choices, f"{key}.{name}")


def with_axes(build: Callable[..., _T], keys: Keys) -> Callable[..., _T]:
    """Returns f(first, **axes) = build(first, keys at those values).

    `sweep` learns the axes of a problem or an optimizer from its function's signature, so f is
    given one that names exactly the axes of this table.
    """

    def factory(first: object, /, **values: object) -> _T:
        return build(first, keys.at(**values))

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter(name, kind) for name in ("first", *keys.axes)]
    vars(factory)["__signature__"] = inspect.Signature(parameters)
    return factory
