"""The options of `leakmeter.memorization`."""

import os
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any

from leakmeter.core.config import Option, ShowRecords
from leakmeter.membership.config import Members, MembershipConfig, NonMembers, TextEndpointOptions


@dataclass(frozen=True)
class MemorizationConfig(TextEndpointOptions, MembershipConfig):
    """Measure how much training text, and which secrets in it, a language model reproduces."""

    report_kind = "memorization"
    default_out = "leakmeter-memorization"
    gate_metrics = ("extracted", "secrets", "exposure")
    gate_example = "extracted=0.01, secrets=0.05 or exposure=4"

    model: Annotated[
        Any, Option("A language model's directory, Hugging Face name or URL.", None, "MODEL")
    ]
    members: Members = None
    non_members: NonMembers = None
    _: KW_ONLY
    canaries: Annotated[
        str | os.PathLike[str] | None,
        Option("The canaries.json, if it is not beside the members' file.", "Records", "FILE"),
    ] = None
    show_records: ShowRecords = False
