"""The table of built-in components, and the loading of those and of installed plug-ins.

Components are named by strings and imported on demand. A command therefore imports only the family
that it runs, and the lower layers import no threat.
"""

import sys
from collections.abc import Iterator
from functools import lru_cache
from importlib.metadata import EntryPoints, entry_points
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

from leakmeter.errors import prefix_errors, wrap_errors

ATTACK_GROUP = "leakmeter.attacks"
ADAPTER_GROUP = "leakmeter.adapters"
FAMILY_GROUP = "leakmeter.families"

COMMAND_CONFIGS = {
    "audit": "membership.config:AuditConfig",
    "memorization": "data_extraction.config:MemorizationConfig",
    "extract": "model_extraction.config:ExtractionConfig",
    "invert": "model_extraction.config:InversionConfig",
    "defend": "defense_search.config:DefenseSearchConfig",
}
"""The commands that produce a report, each with the class that declares its options."""

ATTACK_PACKAGES = {
    "classifier": "membership.classifier.attacks",
    "language": "membership.language.attacks",
    "rag": "membership.rag.attacks",
    "multimodal": "membership.multimodal.attacks",
    "extraction": "model_extraction.attacks",
    "inversion": "model_inversion.attacks",
}
"""The package of each family's built-in attacks. Its docstring opens with the family's title."""

ATTACK_DOC_PAGES = {
    "classifier": "attacks.md",
    "language": "language-attacks.md",
    "rag": "rag.md#the-attacks",
    "multimodal": "multimodal.md#the-attacks",
    "extraction": "extraction-attacks.md",
    "inversion": "extraction-attacks.md#inversion",
}
"""The page under docs/ that the attack catalog links to for each family."""


class FamilyEntry(NamedTuple):
    """A built-in membership family.

    Attributes:
        family_class: Its subclass of `MembershipFamily`.
        predicate: Its `supports_model`, in a module that is cheap to import. None matches anything.
    """

    family_class: str
    predicate: str | None


MEMBERSHIP_FAMILIES = {
    "rag": FamilyEntry("membership.rag.family:RagFamily", "membership.selection:is_rag_audit"),
    "multimodal": FamilyEntry(
        "membership.multimodal.family:MultimodalFamily", "membership.selection:is_multimodal_audit"
    ),
    "language": FamilyEntry(
        "membership.language.family:LanguageFamily", "membership.selection:is_language_audit"
    ),
    "classifier": FamilyEntry("membership.classifier.family:ClassifierFamily", None),
}
"""The first entry whose predicate holds audits the model."""

RESULT_CLASSES = {
    "membership": "membership.result:MembershipResult",
    "memorization": "data_extraction.result:MemorizationResult",
    "extraction": "model_extraction.result:ExtractionResult",
    "inversion": "model_inversion.result:InversionResult",
    "defense": "defense_search.result:DefenseResult",
}
"""The subclass of `BaseResult` for each `kind` of report.json."""

SCHEMA_CLASSES = RESULT_CLASSES | {"canaries": "data_extraction.canaries:CanaryManifest"}
"""The pydantic model of each `kind` of JSON file that has a published schema."""
DEFAULT_SCHEMA_KIND = "membership"

DEMOS = {
    "classifier": "demos.classifier:run_demo",
    "language": "demos.language:run_demo",
    "extraction": "demos.extraction:run_demo",
    "rag": "demos.rag:run_demo",
    "multimodal": "demos.multimodal:run_demo",
}
DEFAULT_DEMO = "classifier"


def import_builtin(reference: str) -> Any:
    """Import a value of one of the tables above: `module` or `module:object` within leakmeter."""
    return resolve_name(f"leakmeter.{reference}")


def load_result_class(kind: str) -> Any:
    """Import the subclass of `BaseResult` for `kind`, or raise KeyError."""
    return import_builtin(RESULT_CLASSES[kind])


def list_plugin_names(group: str) -> list[str]:
    """Return the names of the entry points in `group`, without importing them."""
    return sorted(_find_entry_points(group).names)


def load_plugins(group: str) -> Iterator[tuple[str, Any]]:
    """Yield a description of each entry point in `group`, for messages, and its object.

    Raises:
        InputError: If a plug-in cannot be imported. An audit without it could miss a leak.
    """
    for entry_point in _find_entry_points(group):
        package_name = entry_point.dist.name if entry_point.dist else entry_point.name
        origin = f"the plug-in {package_name} ({entry_point.value})"
        with (
            prefix_errors(f"Cannot load {origin}"),
            wrap_errors(
                "the import failed", "Update or uninstall it.", code="plugin-import-failed"
            ),
        ):
            plugin = entry_point.load()
        yield origin, plugin


def _find_entry_points(group: str) -> EntryPoints:
    paths = (Path(entry).absolute() for entry in sys.path)
    modification_times = tuple((path, path.stat().st_mtime_ns) for path in paths if path.exists())
    return _scan_entry_points(modification_times).select(group=group)


@lru_cache(maxsize=1)
def _scan_entry_points(modification_times: tuple[tuple[Path, int], ...]) -> EntryPoints:
    """Read every package's metadata. An installation changes one of `modification_times`."""
    return entry_points()
