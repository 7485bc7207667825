"""Pickling of jobs and results for cluster workers that share no disk with the client.

Dask's own serialization is not enough. It sends importable modules by name, so the user's code
would have to be on the workers, and it finds futures only in plain containers, so a large object
that is an attribute of a job would be sent again with every job.
"""

import io
import pickle
import sys
import types
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from operator import attrgetter
from typing import Any

import cloudpickle


@contextmanager
def pickle_modules_by_value(modules: Mapping[str, types.ModuleType]) -> Iterator[None]:
    """Make cloudpickle include the code of `modules`, not just their names, during the block."""
    with ExitStack() as stack:
        for name in modules.keys() - cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(modules[name])
            stack.callback(cloudpickle.unregister_pickle_by_value, modules[name])
        yield


def serialize_object(value: object, shared_ids: Collection[int]) -> tuple[bytes, set[int]]:
    """Pickle `value`, with references in place of the shared objects that it contains.

    Args:
        value: The object to send to a worker.
        shared_ids: The `id` of each object that is sent separately.

    Returns:
        The pickle, and the ids that it refers to.
    """
    referenced_ids: set[int] = set()

    def get_reference(obj: object) -> int | None:
        if id(obj) not in shared_ids:
            return None
        referenced_ids.add(id(obj))
        return id(obj)

    return _pickle_with_references(value, get_reference), referenced_ids


def serialize_job_result(result: object, user_module_names: Collection[str]) -> bytes:
    """Pickle `result` with the user's classes and functions by name.

    The client then gets a model of its own classes, not of copies that were pickled by value.
    """

    def get_reference(obj: object) -> tuple[str, str] | None:
        if (
            isinstance(obj, type | types.FunctionType)
            and obj.__module__ in user_module_names
            and "<" not in obj.__qualname__  # Lambdas and locals cannot be looked up by name.
        ):
            return obj.__module__, obj.__qualname__
        return None

    return _pickle_with_references(result, get_reference)


def deserialize_object(content: bytes, shared_objects: Mapping[int, object]) -> Any:
    """Unpickle a job or a result, resolving references from `shared_objects` by id."""

    def resolve_reference(reference: int | tuple[str, str]) -> object:
        if isinstance(reference, int):
            return shared_objects[reference]
        module_name, qualified_name = reference
        return attrgetter(qualified_name)(sys.modules[module_name])

    # A local subclass would be a reference cycle, which keeps `shared_objects` in memory.
    unpickler = pickle.Unpickler(io.BytesIO(content))
    unpickler.persistent_load = resolve_reference  # type: ignore[method-assign]
    return unpickler.load()


class _TorchAwarePickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: object) -> object:
        if "torch" in sys.modules:
            from leakmeter.runtime.torch_serialization import reduce_torch_object

            if (reduction := reduce_torch_object(obj)) is not NotImplemented:
                return reduction
        return super().reducer_override(obj)


def _pickle_with_references(value: object, get_reference: Callable[[object], object]) -> bytes:
    """Pickle `value`, replacing each object for which `get_reference` does not return None."""
    pickler = _TorchAwarePickler(buffer := io.BytesIO())
    pickler.persistent_id = get_reference
    pickler.dump(value)
    return buffer.getvalue()
