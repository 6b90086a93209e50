"""The small language of claims: arithmetic and statistics on a result's metrics.

An expression is parsed as Python but never executed, since a config may come from anyone. `Scope`
walks its tree, and understands only what is listed here.

Every value is a DataArray. A call such as `test_loss("adam", noise=all)` gives one over the seeds
and the axes that are neither fixed nor tuned, arithmetic broadcasts by name, and `median(x)` or
`slope(x, noise)` removes one dimension. A comparison holds if it does so for every entry. A run
that diverged is NaN, which no statistic skips, so it can never support a claim.
"""

import ast
import dataclasses
import functools
import operator
from collections.abc import Callable, Collection, Mapping
from typing import TypeVar

import numpy as np
import xarray as xr

from implicit_norms.experiments.building.metrics import is_by_layer
from implicit_norms.experiments.schema.keys import show, suggest
from implicit_norms.sweeps.selection import select_best

_Data = TypeVar("_Data", xr.Dataset, xr.DataArray)
_Selection = str | float | list[str | float]
_Function = Callable[..., xr.DataArray]
_OPERATORS: dict[type, _Function] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: np.power,
    ast.USub: operator.neg,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
}
_ELEMENTWISE: dict[str, _Function] = {"abs": np.abs, "log": np.log, "sqrt": np.sqrt}


def _stderr(x: xr.DataArray, dim: str) -> xr.DataArray:
    """The standard error of the mean along a dimension."""
    return x.std(dim, ddof=1, skipna=False) / x.sizes[dim] ** 0.5


def _slope(x: xr.DataArray, dim: str) -> xr.DataArray:
    """The least-squares slope of log x against the log of the axis: a power law's exponent."""
    run = x[dim].copy(data=np.log(x[dim].values))
    run = run - run.mean()
    return (run * np.log(x)).sum(dim, skipna=False) / (run**2).sum()


# NaN, which marks a diverged run, is never skipped: it makes every comparison false.
_ALONG: dict[str, Callable[[xr.DataArray, str], xr.DataArray]] = {
    "median": lambda x, dim: x.median(dim, skipna=False),
    "mean": lambda x, dim: x.mean(dim, skipna=False),
    "min": lambda x, dim: x.min(dim, skipna=False),
    "max": lambda x, dim: x.max(dim, skipna=False),
    "argmin": lambda x, dim: x.idxmin(dim).where(x.notnull().all(dim)),
    "stderr": _stderr,
    "lower": lambda x, dim: x.mean(dim, skipna=False) - 2 * _stderr(x, dim),
    "diff": lambda x, dim: x.diff(dim),
    "slope": _slope,
}


# What these estimate from a sample of seeds.
_Estimate = Callable[..., np.ndarray]
_ESTIMATES: dict[str, _Estimate] = {"median": np.median, "mean": np.mean, "lower": np.mean}
RESAMPLE = "resample"


def _resampled(x: xr.DataArray, estimate: _Estimate, count: int) -> xr.DataArray:
    """The bootstrap. Every statistic gets the same draws of seeds, so comparisons stay paired."""
    x = x.transpose("seed", ...)
    values, generator = x.values, np.random.default_rng(0)
    draws = (generator.integers(len(values), size=len(values)) for _ in range(count))
    estimates = np.stack([estimate(values[draw], axis=0) for draw in draws])
    like = x.isel(seed=0, drop=True).expand_dims({RESAMPLE: count})
    return like.copy(data=estimates).where(x.notnull().all("seed"))


class AbsentCase(Exception):
    """An expression names a case whose data is not there."""


@dataclasses.dataclass
class Scope:
    """What the expressions of one claim can refer to.

    Attributes:
        result: the dataset, or one case of it.
        own_axes: each optimizer's axes. Along any other, its runs are only repeated.
        tuned, by: the axes along which `select_best` chooses, and its metric.
        absent: why each missing case did not run.
        values: the claim's named values so far. A later one may use an earlier one.
        resamples: if not 0, each mean or median over seeds is taken of so many bootstrap samples,
            and has a dimension `RESAMPLE`.
        known: the metrics that were looked up, by the text of the call. Tuning is the slow part,
            so the bootstrap shares them.
    """

    result: xr.Dataset
    own_axes: Mapping[str, Collection[str]]
    tuned: Collection[str]
    by: str
    absent: Mapping[str | float, str]
    values: dict[str, xr.DataArray] = dataclasses.field(default_factory=dict)
    resamples: int = 0
    known: dict[str, xr.DataArray] = dataclasses.field(default_factory=dict)

    def evaluate(self, text: str) -> xr.DataArray:
        """Returns an expression's value. Raises a one-line ValueError if it is not understood."""
        with np.errstate(all="ignore"), xr.set_options(arithmetic_join="exact"):
            return self._value(_parsed(text))

    def support(self, check: str) -> float:
        """Returns the share of resamples in which the check's weakest comparison is true.

        Each case and axis value is a comparison of its own. The share in which all are true at once
        would fall with their number, so that many open questions would pass for a refutation.
        """
        with np.errstate(all="ignore"), xr.set_options(arithmetic_join="exact"):
            parts = self._comparisons(_parsed(check))
        shares = (part.mean(RESAMPLE) if RESAMPLE in part.dims else part for part in parts)
        return min(float(share.min()) if share.size else 0.0 for share in shares)

    def _comparisons(self, node: ast.AST) -> list[xr.DataArray]:
        """The comparisons that `and`, or a chain such as a < b < c, joins; each still an array."""
        match node:
            case ast.Compare(left, ops, rest) if all(type(op) in _OPERATORS for op in ops):
                sides = [self._value(side) for side in (left, *rest)]
                pairs = zip(ops, sides, sides[1:], strict=False)
                return [_OPERATORS[type(op)](a, b) for op, a, b in pairs]
            case ast.BoolOp(ast.And(), parts):
                return [comparison for part in parts for comparison in self._comparisons(part)]
        return [self._value(node)]

    def _value(self, node: ast.AST) -> xr.DataArray:
        """Evaluates one node. Any syntax without a case here is refused."""
        match node:
            case ast.Constant(value=int() | float() as number):
                return xr.DataArray(float(number))
            case ast.Name(id=name) if name in self.values:
                return self.values[name]
            case ast.Name(id=name) if name in self._axes:
                if self.result[name].dtype.kind in "iuf":
                    return self.result[name].astype(float)
                raise ValueError(f"{name} has names, not numbers")
            case ast.Name(id=name):
                raise ValueError(f"{name} is unknown; {suggest(name, [*self.values, *self._axes])}")
            case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](self._value(operand))
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](self._value(left), self._value(right))
            case ast.Compare(ops=ops) if all(type(op) in _OPERATORS for op in ops):
                return _all_hold(self._comparisons(node))
            case ast.BoolOp(ast.And()):
                return _all_hold(self._comparisons(node))
            case ast.Call(ast.Name(id=name), arguments, keywords):
                return self._call(name, arguments, keywords)
        raise ValueError(f"{show(ast.unparse(node))} is not allowed in an expression")

    @property
    def _axes(self) -> list[str]:
        """The dimensions that an expression may name, as a keyword or for their coordinates."""
        return [str(dim) for dim in self.result.dims if dim not in ("optimizer", "parameter")]

    def _call(
        self, name: str, arguments: list[ast.expr], keywords: list[ast.keyword]
    ) -> xr.DataArray:
        """A metric of one optimizer, a function of each entry, or a statistic along an axis."""
        metrics = [str(name) for name in self.result.data_vars if "step" in self.result[name].dims]
        match arguments, keywords:
            case [ast.Constant(value=str() as optimizer)], _ if name in metrics:
                call = ast.unparse(ast.Call(ast.Name(name), arguments, keywords))
                if call not in self.known:
                    self.known[call] = self._metric(name, optimizer, keywords)
                return self.known[call]
            case [argument], [] if name in _ELEMENTWISE:
                return _ELEMENTWISE[name](self._value(argument))
            case (([argument] | [argument, ast.Name()]), []) if name in _ALONG:
                x, dim = self._value(argument), ast.unparse([*arguments, ast.Name("seed")][1])
                if dim not in x.dims:
                    raise ValueError(f"{name} is taken along {dim}, but its argument has {x.dims}")
                if self.resamples and dim == "seed" and name in _ESTIMATES:
                    if RESAMPLE in x.dims:
                        return x.reduce(_ESTIMATES[name], dim)
                    return _resampled(x, _ESTIMATES[name], self.resamples)
                return _ALONG[name](x, dim)
        known = [*metrics, *_ELEMENTWISE, *_ALONG]
        if name not in known:
            raise ValueError(f"{name} is no recorded metric or function; {suggest(name, known)}")
        if name in metrics:
            raise ValueError(f'write {name}("optimizer", axis=value)')
        raise ValueError(f"write {name}(x, axis)" if name in _ALONG else f"write {name}(x)")

    def _metric(self, name: str, optimizer: str, keywords: list[ast.keyword]) -> xr.DataArray:
        """One optimizer's values of a metric: by default at the last step, and tuned.

        A keyword fixes an axis, or with a list or `all` keeps it as a dimension. The tuned axes
        that no keyword names are then chosen for each seed, at each point of the others.
        """
        if is_by_layer(name):
            raise ValueError(f"{name} has a value for each layer, and a claim needs one for a run")
        runs = self._select(self.result, "optimizer", optimizer)
        chosen: dict[str, _Selection | None] = {"step": int(runs["step"][-1])}
        for keyword in keywords:
            if keyword.arg is None or keyword.arg not in self._axes:
                raise ValueError(f"{keyword.arg} is no axis; {suggest(keyword.arg, self._axes)}")
            chosen[keyword.arg] = _selection(keyword.value)
        step = chosen.pop("step")
        for axis, wanted in chosen.items():
            if axis in self.tuned and axis not in self.own_axes[optimizer]:
                raise ValueError(f"{show(optimizer)} has no axis {axis}")
            # Optimizers may have different values of an axis, and `all` means this one's own.
            ran = runs["ran"].any([dim for dim in runs["ran"].dims if dim != axis])
            runs = runs.isel({axis: ran.values})
            runs = runs if wanted is None else self._select(runs, axis, wanted)
        best = select_best(runs, self.by, over=[axis for axis in self.tuned if axis not in chosen])
        values = best[name].where(~best["diverged"]).reset_coords(drop=True).astype(float)
        return values if step is None else self._select(values, "step", step)

    def _select(self, data: _Data, axis: str, wanted: _Selection) -> _Data:
        """Selects values of an axis, in the result's order. An error names the nearest one."""
        present: list[str | float] = data[axis].values.tolist()
        for value in wanted if isinstance(wanted, list) else [wanted]:
            if axis == "case" and value in self.absent:
                raise AbsentCase(self.absent[value])
            if value not in present:
                raise ValueError(f"no {axis} is {show(value)}; {suggest(value, present)}")
        ordered = [v for v in present if v in wanted] if isinstance(wanted, list) else wanted
        return data.sel({axis: ordered}, drop=True)


def _parsed(text: str) -> ast.expr:
    """The tree of an expression, which may run over several lines of the config."""
    try:
        return ast.parse(" ".join(text.split()), mode="eval").body
    except (SyntaxError, RecursionError, MemoryError):
        raise ValueError(f"{show(text)} is not an expression") from None


def _selection(node: ast.expr) -> _Selection | None:
    """The value of a keyword. None stands for `all`."""
    if ast.unparse(node) == "all":
        return None
    try:
        value = ast.literal_eval(node)
    except (ValueError, TypeError):
        value = None
    if not isinstance(value, int | float | str | list) or value == []:
        raise ValueError(f"{show(ast.unparse(node))} must be a value, a list of values, or all")
    return value


def _all_hold(parts: list[xr.DataArray]) -> xr.DataArray:
    """Whether the comparisons hold everywhere, for each resample if there are any."""
    if any(part.dtype != bool for part in parts):
        raise ValueError('"and" joins comparisons, not numbers')
    each = (part.all([d for d in part.dims if d != RESAMPLE]) & (part.size > 0) for part in parts)
    return functools.reduce(operator.and_, (part.reset_coords(drop=True) for part in each))
