"""Loading the models of a multimodal audit."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from leakmeter.core.command import build_model_config
from leakmeter.errors import InputError
from leakmeter.membership.config import AuditConfig
from leakmeter.membership.inputs import REFERENCE_IS_TARGET_WARNING
from leakmeter.models.chat.session import ResponseCollector, open_chat_session
from leakmeter.models.config import ModelConfig
from leakmeter.models.sources import import_object, is_import_name, is_url
from leakmeter.runtime.context import RunContext
from leakmeter.runtime.extras import require_extra

if TYPE_CHECKING:
    from leakmeter.models.vision.base import DualEncoder
    from leakmeter.models.vision.generative import VisionLanguageModel

type LocalVisionModel = DualEncoder | VisionLanguageModel


@dataclass
class MultimodalModels:
    """The models of a multimodal audit.

    Attributes:
        local_model: The target, unless it is an endpoint.
        chat_session: The connection to the target, if it is an endpoint.
        reference: A local model of the target's kind that was not trained on the pairs.
        warnings: Problems that were found while loading, for the report.
    """

    config: AuditConfig
    context: RunContext
    local_model: LocalVisionModel | None = None
    chat_session: ResponseCollector | None = None
    reference: LocalVisionModel | None = None
    warnings: list[str] = field(default_factory=list)

    @classmethod
    def load(cls, config: AuditConfig, context: RunContext) -> MultimodalModels:
        """Load `config.model` and `config.reference`.

        Raises:
            InputError: If a model cannot be loaded, or the reference is a URL or of another kind.
        """
        models = cls(config, context)
        if is_url(config.model):
            models.chat_session = open_chat_session(config.model, models.model_config, context)
        else:
            models.local_model = models.load_local(config.model)
        if config.reference is None:
            return models
        if is_url(config.reference):
            raise InputError(
                "For images, --reference must be a local model, not a URL.",
                code="remote-vision-reference",
            )
        reference = models.load_local(config.reference)
        if bool(as_generative_model(reference)) != models.is_generative:
            raise InputError(
                "The model and --reference must both be dual encoders, or both generate text. "
                "Give the model from before fine-tuning as --reference.",
                code="reference-kind-mismatch",
            )
        if models.local_model and reference.fingerprint == models.local_model.fingerprint:
            models.warnings.append(REFERENCE_IS_TARGET_WARNING)
        else:
            models.reference = reference
        return models

    @property
    def model_config(self) -> ModelConfig:
        """The options that model loaders read."""
        return build_model_config(self.config, self.context)

    @property
    def is_generative(self) -> bool:
        """Whether the target generates text, as opposed to being a dual encoder."""
        return self.local_model is None or bool(as_generative_model(self.local_model))

    def load_local(self, source: Any) -> LocalVisionModel:
        """Load a model. If it lacks a processor, use the target's or the `tokenizer` option."""
        processor = self.local_model.processor if self.local_model else self.config.tokenizer
        return load_local_vision_model(source, self.model_config, processor)


def load_local_vision_model(
    source: Any, model_config: ModelConfig, processor: Any = None
) -> LocalVisionModel:
    """Load a dual encoder or a vision-language model.

    Args:
        source: A Hugging Face name, directory or model, `(model, processor)` or `module:object`.
        model_config: The user's options, such as `device`.
        processor: A processor or its source, for a model that comes without one.

    Raises:
        InputError: If the `vision` extra is missing, or the model cannot be loaded.
    """
    require_extra("vision", "local models of images")
    from leakmeter.models.vision.loading import load_vision_model

    source = import_object(source) if is_import_name(source) else source
    return load_vision_model(source, model_config, processor)


def as_generative_model(model: LocalVisionModel) -> VisionLanguageModel | None:
    """Return `model` if it generates text, or None if it is a dual encoder."""
    from leakmeter.models.vision.generative import VisionLanguageModel  # It imports torch.

    return model if isinstance(model, VisionLanguageModel) else None
