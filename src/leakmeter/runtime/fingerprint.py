"""Content digests of Python objects for cache keys, and telling user modules from libraries."""

import io
import re
import sys
import sysconfig
import types
from dataclasses import dataclass
from functools import cache
from hashlib import sha256
from importlib.metadata import distributions
from pathlib import Path

import cloudpickle

PACKAGE_NAMES_BY_MODULE = {
    "numpy": "numpy", "scipy": "scipy", "pandas": "pandas", "sklearn": "scikit-learn",
    "xgboost": "xgboost", "lightgbm": "lightgbm", "torch": "torch", "onnxruntime": "onnxruntime",
    "transformers": "transformers", "peft": "peft",
}  # fmt: skip
"""The packages whose version can change the results, by import name."""

_PLAIN_DATA_TYPES = (bool, int, float, str, bytes, tuple, list, dict, set, frozenset)
_UUID_PATTERN = re.compile("[0-9a-f]{32}")
_MEMORY_ADDRESS_ATTRIBUTE = "_stop_words_id"
"""scikit-learn's text vectorizers store an object's `id` in this attribute."""


@dataclass(frozen=True)
class ObjectFingerprint:
    """The digest of an object, such as a trainer.

    Attributes:
        digest: Covers its state, its libraries' versions, and the user's source and globals.
        is_complete: False if it runs the user's code, which may read files that no digest covers.
    """

    digest: str
    is_complete: bool


def compute_object_fingerprint(value: object) -> ObjectFingerprint | None:
    """Return the fingerprint of `value`, or None if it cannot be pickled, as an open file can't."""
    module_names: set[str] = set()
    is_complete = True
    try:
        digest = sha256(_pickle_deterministically(value, module_names))
        for name in sorted(module_names):
            package = name.partition(".")[0]
            if package in {*sys.stdlib_module_names, "leakmeter"}:
                continue
            version = getattr(sys.modules.get(package), "__version__", None)
            if is_installed_module(name) and version:
                file = get_source_file(sys.modules.get(name))
                digest.update(str(version).encode() + (file.read_bytes() if file else b""))
            else:
                is_complete = False
                digest.update(_read_user_code(name))
    except Exception:  # Pickling runs the objects' own code, which may raise anything.
        return None
    return ObjectFingerprint(digest.hexdigest(), is_complete)


def get_source_file(module: object) -> Path | None:
    """Return the resolved path that `module` was loaded from, if it has one."""
    filename = vars(module).get("__file__") if isinstance(module, types.ModuleType) else None
    return _resolve_path(filename) if isinstance(filename, str) else None


def is_installed_module(name: str) -> bool:
    """Return whether a loaded module is part of the standard library or an installed package."""
    file = get_source_file(sys.modules.get(name))
    return file is not None and _is_installed_file(file)


def find_user_modules() -> dict[str, types.ModuleType]:
    """Return the loaded modules that another machine with the same packages could not import."""
    return {
        name: module
        for name, module in sys.modules.copy().items()
        if (file := get_source_file(module))
        and file.suffix == ".py"
        and module.__name__ == name
        and name.partition(".")[0] != "leakmeter"
        and not is_installed_module(name.partition(".")[0])
        and not _is_installed_file(file)
    }


class _DeterministicPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Writes the same bytes in every process, and records each class's and function's module."""

    def __init__(self, file: io.BytesIO, module_names: set[str]) -> None:
        super().__init__(file)
        self.module_names = module_names

    def persistent_id(self, obj: object) -> object:
        """Return a substitute for an object whose pickle depends on hash order or an address."""
        if type(obj) is set or type(obj) is frozenset:
            return sorted(_pickle_deterministically(item, self.module_names) for item in obj)
        if type(obj) is dict and _MEMORY_ADDRESS_ATTRIBUTE in obj:
            return [item for item in obj.items() if item[0] != _MEMORY_ADDRESS_ATTRIBUTE]
        if (torch := sys.modules.get("torch")) and isinstance(obj, torch.Tensor):
            content = obj.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
            return repr([obj.dtype, obj.shape, obj.requires_grad]), sha256(content).digest()
        return None

    def reducer_override(self, obj: object) -> object:
        if isinstance(obj, type | types.FunctionType):
            self.module_names.add(obj.__module__ or "__main__")
        reduction = super().reducer_override(obj)
        if isinstance(obj, type) and reduction is not NotImplemented:
            # cloudpickle gives a class that is defined in a script a random id. Drop that.
            constructor, arguments, *state = reduction
            arguments = tuple(
                argument
                for argument in arguments
                if not (type(argument) is str and _UUID_PATTERN.fullmatch(argument))
            )
            return constructor, arguments, *state
        return reduction


def _pickle_deterministically(value: object, module_names: set[str]) -> bytes:
    _DeterministicPickler(buffer := io.BytesIO(), module_names).dump(value)
    return buffer.getvalue()


def _read_user_code(module_name: str) -> bytes:
    """Return the source and plain-data globals of a module and of user modules in its directory."""
    if (file := get_source_file(sys.modules.get(module_name))) is None:
        return b""  # Defined in a notebook, and so already pickled by value.
    contents = []
    for name, module in sorted(sys.modules.copy().items()):
        source = get_source_file(module)
        is_sibling = source and source.is_relative_to(file.parent) and not is_installed_module(name)
        if source and (name == module_name or is_sibling) and not name.startswith("leakmeter."):
            plain_globals = {
                key: value
                for key, value in vars(module).items()
                if isinstance(value, _PLAIN_DATA_TYPES) and not key.startswith("__")
            }
            contents += [source.read_bytes(), _pickle_deterministically(plain_globals, set())]
    return b"".join(contents)


@cache
def _resolve_path(filename: str) -> Path:
    return Path(filename).resolve()


@cache
def _is_installed_file(file: Path) -> bool:
    return (
        # Matched by name, since on shared clusters packages come from several such directories.
        not {"site-packages", "dist-packages"}.isdisjoint(file.parts)
        or file.is_relative_to(_resolve_path(sysconfig.get_path("stdlib")))
        or any(file in _list_installed_files(directory) for directory in file.parents)
    )


@cache
def _list_installed_files(directory: Path) -> frozenset[Path]:
    """Return the files from `pip install --target`. A project's own egg-info has no RECORD."""
    return frozenset(
        directory / file
        for package in distributions(path=[str(directory)])
        if package.read_text("RECORD")
        for file in package.files or ()
    )
