"""The public interface as plain data. Run as a script on a release, it prints that release's."""

import importlib
import inspect
import json

import click

import implicit_norms as inorm

MODULES = ["", "metrics", "ntk", "theory", "synthetic", "teachers", "plots", "experiments"]
MODULES += ["potentials", "estimators", "comparison"]


def parameters(function):
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def of_class(name, kind):
    if hasattr(kind, "_fields"):
        yield f"{name} as a tuple", list(kind._fields)
    elif inspect.isfunction(kind.__init__) and not inspect.isabstract(kind):
        yield name, parameters(kind)
    for attribute, value in inspect.getmembers(kind):
        defined_here = inspect.isfunction(value) or inspect.ismethod(value)
        if (getattr(getattr(value, "fget", value), "__module__", None) or "").startswith("sklearn"):
            continue
        if not attribute.startswith("_") and (defined_here or isinstance(value, property)):
            yield f"{name}.{attribute}", parameters(value) if defined_here else []


def interface():
    found = {}
    for path in MODULES:
        module = getattr(inorm, path) if path else inorm
        for attribute in set(module.__all__) - {"stax"}:
            name, value = f"{path}.{attribute}".lstrip("."), getattr(module, attribute)
            found[name] = parameters(value) if inspect.isfunction(value) else []
            if inspect.isclass(value):
                found.update(of_class(name, value))
    main = importlib.import_module("implicit_norms.cli").main
    for name in main.list_commands(click.Context(main)):
        options = main.get_command(click.Context(main), name).params
        found[f"command {name}"] = [flag for o in options for flag in (*o.opts, *o.secondary_opts)]
    found["metric names"] = list(inorm.metrics.NAMES)
    X, y = [[1.0, 0.0], [0.0, 1.0]], [1.0, -1.0]
    results = {
        "train": inorm.train(inorm.LinearProblem(X, y), inorm.pgd(0.1), steps=1),
        "a split": inorm.LinearProblem(X, y, test=(X, y)).test,
        "min_norm_solution's status": inorm.min_norm_solution(X, y, full_output=True)[1],
        "max_margin_solution": inorm.max_margin_solution(X, y),
    }
    return found | {f"{name} as a tuple": list(value._fields) for name, value in results.items()}


if __name__ == "__main__":
    lines = [f" {json.dumps(k)}: {json.dumps(v)}" for k, v in sorted(interface().items())]
    print("{\n" + ",\n".join(lines) + "\n}")
