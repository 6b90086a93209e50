"""The reference says what each public name returns, and describes each type that is returned."""

import dataclasses
import inspect
import pkgutil
import re
import runpy
import typing
from pathlib import Path

import pytest

from implicit_norms.experiments.schema.keys import Count, Keys, Positive, Tunable

DOCS = Path(__file__).parent.parent / "docs"
ENTRY = re.compile(r"^::: (\S+)(?:\n +options: (.*))?", re.MULTILINE)


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("implicit_norms")


def entries(page):
    """Each function and class on a page, with the members that it is limited to, if any."""
    for path, options in ENTRY.findall((DOCS / page).read_text("utf-8")):
        thing = pkgutil.resolve_name(path)
        if inspect.ismodule(thing):
            # `ntk.stax` is another package, which takes long to load.
            named = (getattr(thing, name) for name in thing.__all__ if name != "stax")
            yield from ((member, None) for member in named if callable(member))
        elif listed := re.search(r"\bmembers: (?:false|\[(.*?)\])", options):
            yield thing, re.findall(r"\w+", listed[1] or "")
        else:
            yield thing, None


@pytest.fixture(scope="module")
def reference():
    return dict(entries("api.md"))


def members(cls, listed):
    """The methods and documented properties that a class inherits from the package or defines."""
    if listed is None:
        ours = filter(is_ours, cls.__mro__)
        listed = {name for base in ours for name in vars(base) if not name.startswith("_")}
    for name in sorted(listed):
        member = getattr(cls, name, None)
        getter = getattr(member, "fget", None) or getattr(member, "func", None)
        if getter and is_ours(getter) and getter.__doc__:
            yield getter, True
        elif inspect.isroutine(member) and is_ours(member) and not name.startswith("tree_"):
            yield member, False


def functions(reference):
    """Each function, method and property getter, and whether it is the last."""
    for thing, listed in reference.items():
        yield from members(thing, listed) if inspect.isclass(thing) else [(thing, False)]


def says_what_it_returns(function):
    text = inspect.getdoc(function) or ""
    if inspect.signature(function).return_annotation is None:
        return bool(text)
    return bool(re.search(r"\A(Returns|.* and returns) \S|^Returns:\n +\S", text, re.MULTILINE))


def classes_in(annotation, module):
    if isinstance(annotation, str):  # it may name a package that is imported late
        found = (getattr(module, name, None) for name in re.findall(r"\w+", annotation))
        return {cls for cls in found if inspect.isclass(cls) and is_ours(cls)}
    if arguments := typing.get_args(annotation):
        return {cls for argument in arguments for cls in classes_in(argument, module)}
    return {annotation} if inspect.isclass(annotation) and is_ours(annotation) else set()


def fields(cls):
    """The annotations of a result's fields. A dataclass's are those that its docstring names."""
    annotated = {
        name: annotation
        for base in filter(is_ours, reversed(cls.__mro__))
        for name, annotation in inspect.get_annotations(base).items()
        if not name.startswith("_")
    }
    if dataclasses.is_dataclass(cls):
        return {name: annotated[name] for name in annotated.keys() & attributes(cls)}
    return annotated if issubclass(cls, tuple) else {}


def attributes(cls):
    section = inspect.getdoc(cls).partition("Attributes:\n")[2]
    return {*re.findall(r"\w+", " ".join(re.findall(r"^ +([\w, ]+):", section, re.MULTILINE)))}


def test_every_public_function_and_method_says_what_it_returns(reference):
    checked = {function for function, is_property in functions(reference) if not is_property}
    assert {"sweep", "excess_risk", "linearize", "predict_proba"} <= {f.__name__ for f in checked}
    assert sorted(f.__qualname__ for f in checked if not says_what_it_returns(f)) == []


def test_a_docstring_that_leaves_out_the_result_is_noticed():
    def silent() -> int:
        """Counts the rows."""

    def explicit() -> int:
        """Counts the rows.

        Returns:
            Their number.
        """

    assert says_what_it_returns(explicit) and not says_what_it_returns(silent)


def test_every_result_type_has_an_entry(reference):
    returned = set()
    for function, _ in functions(reference):
        annotation = inspect.signature(function).return_annotation
        returned |= classes_in(annotation, inspect.getmodule(function))
    for cls in filter(inspect.isclass, reference):
        for annotation in fields(cls).values():
            returned |= classes_in(annotation, inspect.getmodule(cls))
    assert {"Run", "SolutionStatus", "Score"} <= {cls.__name__ for cls in returned}
    assert returned - set(reference) == set()


def test_every_class_has_a_docstring_and_every_result_tuple_describes_its_fields(reference):
    for cls in filter(inspect.isclass, reference):
        assert cls.__doc__, cls
        assert set(fields(cls)) <= attributes(cls), cls


def test_the_config_keys_come_from_the_schema_and_each_needs_a_meaning():
    hook = runpy.run_path(str(DOCS / "config_keys.py"))
    page = hook["on_page_markdown"]((DOCS / "configs.md").read_text("utf-8"))
    assert "| **`steps`** | the number of updates. |" in page and "`b2 = 0.999` †" in page

    class Example(Keys):
        """A table.

        Keys:
            steps, rounds: how long
                it takes.
        """

        rounds: Count
        damping: Tunable[Positive] = 1.0

    assert hook["meaning"](Example, "rounds") == "how long it takes."
    with pytest.raises(LookupError, match="Example does not describe its key damping"):
        hook["meaning"](Example, "damping")
