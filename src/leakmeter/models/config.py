"""The settings that model adapters read."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from leakmeter.runtime.executors import Executor
from leakmeter.runtime.http import RequestLimits

TOO_LARGE_TO_FINE_TUNE_MESSAGE = (
    "fine-tunes the reference, which does not fit in the GPUs' memory: add GPUs"
)


@dataclass(frozen=True)
class ModelConfig:
    """How to load, run or connect to a model.

    `core.command.build_model_config` copies each field from the command's option of the same name.

    Attributes:
        executor: Where the model's jobs run.
        tokenizer_sources: Where to look for a local language model's tokenizer, in order.
        as_served: Whether an estimator exposes only what a prediction server would.
    """

    device: str | None = None
    trust_pickle: bool = False
    dtype: str | None = None
    window: int | None = None
    batch_tokens: int | None = None
    served_model: str | None = None
    request: Any = None
    reply: str | None = None
    batch_size: int | None = None
    budget: int | None = None
    rate: float | None = None
    timeout: float | None = None
    jobs: int | None = None
    executor: Executor = field(default_factory=Executor)
    tokenizer_sources: Sequence[Any] = ()
    as_served: bool = False

    def to_reference_config(self) -> ModelConfig:
        """Return the config of the reference model, whose served name is its URL's fragment."""
        return replace(self, served_model=None)

    @property
    def request_limits(self) -> RequestLimits:
        """The limits on requests to a server, with defaults for those that are not set."""
        limits: dict[str, Any] = {
            "budget": self.budget,
            "rate": self.rate,
            "jobs": self.jobs,
            "timeout": self.timeout,
        }
        return RequestLimits(**{name: value for name, value in limits.items() if value})
