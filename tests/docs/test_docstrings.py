"""Every public name has a docstring."""

import inspect
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import get_args

import pytest
from pydantic import BaseModel

import leakmeter
import leakmeter.attacks
import leakmeter.defenses
from leakmeter.core.attacks import list_attack_families, load_attack_catalog
from leakmeter.data_extraction.canary_insertion import CanaryFiles
from leakmeter.report.comparison import ReportComparison
from leakmeter.runtime.plugins import RESULT_CLASSES, load_result_class

pytestmark = pytest.mark.unit

DESCRIPTOR_TYPES = property | cached_property | classmethod | staticmethod


def iter_model_classes(annotation):
    """Yield the pydantic models in `annotation` and, recursively, in their fields."""
    children = get_args(annotation)
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
        children = [field.annotation for field in annotation.model_fields.values()]
    for child in children:
        yield from iter_model_classes(child)


def iter_undocumented_names(definition, package="leakmeter"):
    """Yield the names that lack a docstring, of `definition` and its public members.

    An override may inherit its docstring.
    """
    # A dataclass without a docstring gets its signature as one.
    if not definition.__doc__ or definition.__doc__.startswith(f"{definition.__name__}("):
        yield definition.__qualname__
    for owner in getattr(definition, "__mro__", ()):
        for name, member in vars(owner).items() if owner.__module__.startswith(package) else ():
            is_method = inspect.isfunction(member) or isinstance(member, DESCRIPTOR_TYPES)
            docstrings = (vars(base)[name].__doc__ for base in owner.__mro__ if name in vars(base))
            if is_method and not name.startswith("_") and not any(docstrings):
                yield f"{owner.__qualname__}.{name}"


def list_undocumented_names(definitions):
    return sorted({name for value in definitions for name in iter_undocumented_names(value)})


@pytest.mark.parametrize("package", [leakmeter, leakmeter.attacks, leakmeter.defenses])
def test_package_exports_have_docstrings(package):
    assert package.__doc__
    exports = {name: getattr(package, name) for name in package.__all__}
    assert list_undocumented_names(filter(callable, exports.values())) == []
    source = "".join(path.read_text("utf-8") for path in Path(package.__file__).parent.glob("*.py"))
    for constant in (name for name, value in exports.items() if not callable(value)):
        assert re.search(rf'^{constant} = .*\n"""', source, re.MULTILINE), constant


def test_result_classes_have_docstrings():
    root_classes = ReportComparison, *map(load_result_class, RESULT_CLASSES)
    model_classes = {model for root in root_classes for model in iter_model_classes(root)}
    assert list_undocumented_names({CanaryFiles, *model_classes}) == []


@pytest.mark.parametrize("family", list_attack_families())
def test_attacks_have_summaries(family):
    assert [
        name for name, attack in load_attack_catalog(family).items() if not attack.summary
    ] == []


def test_missing_docstring_is_detected():
    @dataclass
    class Undocumented:
        @property
        def size(self): ...

        def get_size(self):
            """Return the size."""

    names = [name.rpartition(".")[2] for name in iter_undocumented_names(Undocumented, __name__)]
    assert names == ["Undocumented", "size"]
