"""The tables of a config as pydantic models, whose tunable keys can be axes of a sweep."""

import difflib
import functools
import inspect
from collections.abc import Callable, Collection
from typing import Annotated, Self, TypeVar, cast

import numpy as np
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from implicit_norms.experiments.schema.errors import (
    ConfigError,
    fail,
    require_among,
    show,
    shown_key,
    suggest,
)
from implicit_norms.experiments.schema.values import Positive, Toml, at_least, at_most, check_axis

_T = TypeVar("_T")
_Keys = TypeVar("_Keys", bound="Keys")
_LONGEST_RANGE = 10_000


class _KeyMistake(ValueError):
    """What a table's validator raises to blame one of its keys."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(problem)
        self.name = name


class Keys(BaseModel):
    """One checked table. A `Tunable` key that is an axis holds a tuple, until `at` picks one."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _only_known_keys(cls, given: object) -> object:
        if not isinstance(given, dict):
            raise ValueError(f"expected a table, got {show(given)}")
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for name in given:
            if name not in known:
                raise _KeyMistake(shown_key(name), f"unknown key; {suggest(name, known)}")
        return given

    @classmethod
    def tunable(cls) -> list[str]:
        return [name for name, field in cls.model_fields.items() if _AXIS in field.metadata]

    @classmethod
    def read(cls, given: Toml, key: str, grid: Toml | None = None) -> Self:
        """Returns the checked table at `key`. A tunable key that it lacks comes from `grid`."""
        shared = {n: v for n, v in (grid or {}).items() if n in cls.tunable() and n not in given}
        for name, values in shared.items():
            if not isinstance(values, list | dict):
                fail(f"grid.{name}", f"expected a list in square brackets, got {show(values)}")
        try:
            return cls.model_validate(given | shared)
        except ValidationError as error:
            path, problem = cls._first_mistake(error)
            table = "grid" if path and path[0] in shared else key
            raise ConfigError(f"{'.'.join(filter(None, [table, *path]))}: {problem}") from None

    @classmethod
    def _first_mistake(cls, error: ValidationError) -> tuple[list[str], str]:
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
        """Returns a copy with these values, which may be traced, and so are not checked."""
        return self.model_copy(update=values)


class _Range(Keys):
    start: Positive = Field(alias="from")
    to: Positive
    count: Annotated[int, at_least(2), at_most(_LONGEST_RANGE)]


def _one_or_an_axis(value: object, check: ValidatorFunctionWrapHandler) -> object:
    if isinstance(value, dict):
        span = _Range.model_validate(value)
        # Rounded, so that 0.1 in a range and 0.1 in a list are the same coordinate.
        value = [float(f"{v:.6g}") for v in np.geomspace(span.start, span.to, span.count)]
    return check_axis(tuple(map(check, value))) if isinstance(value, list) else check(value)


_AXIS = WrapValidator(_one_or_an_axis)
# A value; or a list, or a geometric range such as { from = 0.01, to = 10, count = 4 }.
Tunable = Annotated[_T, _AXIS]


@functools.cache
def _combined(*parts: type[Keys]) -> type[Keys]:
    return type(parts[0].__name__, parts[::-1], {"__module__": __name__})


def combined(main: type[_Keys], *more: type[Keys]) -> type[_Keys]:
    """Returns a table with the keys and methods of all these, in their order."""
    return cast(type[_Keys], _combined(cast(type[Keys], main), *more)) if more else main


def read_selector(
    given: Toml, key: str, name: str, choices: Collection[str], others: Collection[str]
) -> str:
    """Returns the value of the key that decides which other keys a table may have."""
    if name not in given:
        unknown = [word for word in given if word not in others]
        for word in difflib.get_close_matches(name, unknown, n=1):
            fail(f"{key}.{shown_key(word)}", f"unknown key; the nearest is {show(name)}")
        fail(f"{key}.{name}", f"missing; choose from {', '.join(choices)}")
    return require_among(given[name], choices, f"{key}.{name}")


def with_axes(build: Callable[..., _T], keys: Keys) -> Callable[..., _T]:
    """Returns f(first, **axes) = build(first, keys at those values).

    It has the signature from which `sweep` learns its axes.
    """

    def factory(first: object, /, **values: object) -> _T:
        return build(first, keys.at(**values))

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter(name, kind) for name in ("first", *keys.axes)]
    vars(factory)["__signature__"] = inspect.Signature(parameters)
    return factory
