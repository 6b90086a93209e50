"""The types of a config's values. Each explains a wrong value in the config's own terms."""

import functools
from collections.abc import Collection
from typing import Annotated, Any, TypeAlias, TypeVar

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainValidator,
    StrictBool,
    TypeAdapter,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from implicit_norms.experiments.schema.errors import not_a_choice, show

_T = TypeVar("_T")
_LARGEST_INTEGER = 2**31 - 1
# A table as the TOML parser returns it, before any check.
Toml: TypeAlias = dict[str, Any]


def _expecting(wanted: str) -> WrapValidator:
    def validate(value: object, check: ValidatorFunctionWrapHandler) -> object:
        try:
            return check(value)
        except ValidationError:
            raise ValueError(f"expected {wanted}, got {show(value)}") from None

    return WrapValidator(validate)


def choice(choices: Collection[str]) -> PlainValidator:
    """Returns a validator for one of `choices`, as they are when a config is read."""

    def validate(value: object) -> str:
        if not isinstance(value, str) or value not in choices:
            raise ValueError(not_a_choice(value, choices))
        return value

    return PlainValidator(validate)


def by_type(kind: type, then: object, otherwise: object) -> PlainValidator:
    """Returns a union that reports only the error of the branch that the value's type selects."""

    @functools.cache
    def branch(is_kind: bool) -> TypeAdapter[object]:
        return TypeAdapter(then if is_kind else otherwise)  # type: ignore[arg-type]

    return PlainValidator(lambda value: branch(type(value) is kind).validate_python(value))


_Finite = Annotated[float, Field(strict=True, allow_inf_nan=False)]
Number = Annotated[_Finite, _expecting("a number")]
Positive = Annotated[_Finite, Field(gt=0), _expecting("a number above 0")]
NonNegative = Annotated[_Finite, Field(ge=0), _expecting("a number at least 0")]
AtLeastOne = Annotated[_Finite, Field(ge=1), _expecting("a number at least 1")]
AboveOne = Annotated[_Finite, Field(gt=1), _expecting("a number above 1")]
Share = Annotated[_Finite, Field(ge=0, le=1), _expecting("a number at least 0 and at most 1")]
BelowOne = Annotated[_Finite, Field(ge=0, lt=1), _expecting("a number at least 0 and below 1")]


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
            _expecting(f"a whole number of at least {limit}"),
            at_most(_LARGEST_INTEGER),
        ]
    )
    return PlainValidator(lambda value: whole.validate_python(value))


Whole = Annotated[int, at_least(0)]
Count = Annotated[int, at_least(1)]
Boolean = Annotated[StrictBool, _expecting("true or false, without quotes")]
Text = Annotated[
    str, Field(strict=True, pattern=r"^\s*[^\s\x00][^\x00]*$"), _expecting("some text in quotes")
]
# A column or a class, by its name or its number.
Label = Annotated[str | int, by_type(int, int, Text)]
_Int64 = Annotated[int, Field(gt=-(2**63), lt=2**63), _expecting("a smaller number")]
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


def check_axis(values: tuple[_T, ...]) -> tuple[_T, ...]:
    if any(isinstance(value, str) for value in values):
        raise ValueError(f"a list of values may hold only numbers, got {show(values)}")
    return _distinct(_not_empty(values))


def _is_tables(value: object) -> object:
    if not isinstance(value, list) or not all(isinstance(entry, dict) for entry in value):
        raise ValueError("expected tables, each with its name in double brackets")
    return value


Subtable = Annotated[Toml, _expecting("a table, with its name in square brackets")]
Subtables = Annotated[list[Toml], PlainValidator(_is_tables)]
