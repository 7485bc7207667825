"""Querying the models of a multimodal audit to build `PairSignals`."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from importlib.metadata import version
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from leakmeter.data.audit_dataset import AuditDataset
from leakmeter.data.dataset import RecordDataset
from leakmeter.data.images import Pair
from leakmeter.data.texts.record import WORD_PATTERN
from leakmeter.membership.inputs import resolve_train_function
from leakmeter.membership.multimodal.extractors import (
    CAPTION_SAMPLING_SPECS,
    DEFAULT_CAPTION_PROMPT,
    DualEncoderSignalExtractor,
    EndpointSignalExtractor,
    ImageSignalJob,
    VisionLanguageSignalExtractor,
    extract_appearance_features,
    run_image_jobs,
)
from leakmeter.membership.multimodal.inputs import (
    LocalVisionModel,
    MultimodalModels,
    load_local_vision_model,
)
from leakmeter.membership.multimodal.signals import PairSignals, Reading
from leakmeter.models.language.auxiliary import AuxiliaryModels
from leakmeter.models.training import (
    ReferenceTrainingJob,
    call_train_function,
    train_reference_models,
)
from leakmeter.runtime.cache import OutputCache
from leakmeter.runtime.context import CachedJobRunner, ProgressReporter
from leakmeter.runtime.fingerprint import compute_object_fingerprint
from leakmeter.stats.crossfit import sample_stratified_half

if TYPE_CHECKING:
    from leakmeter.models.vision.base import DualEncoder
    from leakmeter.models.vision.generative import VisionLanguageModel

MIN_CAPTION_TOKENS, MAX_CAPTION_TOKENS = 12, 64
CAPTION_TOKENS_PER_WORD = 1.3


@dataclass(frozen=True)
class VisionLanguageTrainer:
    """A `Trainer` that calls the user's `train(pairs, seed)`, or else fine-tunes the reference."""

    models: MultimodalModels
    prompt: str
    train_function: Callable[..., Any] | None

    def train_model(
        self, dataset: RecordDataset[Pair], *, seed: int, thread_count: int | None
    ) -> LocalVisionModel:
        if self.train_function is None:
            from leakmeter.models.vision.fine_tuning import (
                DEFAULT_VISION_TUNING_EPOCHS,
                fine_tune_vision_language_model,
            )

            reference = cast("VisionLanguageModel", self.models.reference)
            with self.models.context.progress.show_bar(
                "Training a shadow model", DEFAULT_VISION_TUNING_EPOCHS * len(dataset)
            ) as advance:
                return fine_tune_vision_language_model(
                    reference, list(dataset), self.prompt, seed, on_step=advance
                )
        entries = [
            {"image": pair.source, "text": pair.text, "prompt": pair.prompt} for pair in dataset
        ]
        model = call_train_function(self.train_function, entries, seed, parameter_name="pairs")
        return self.models.load_local(model)


class MultimodalSignalBuilder:
    """Runs each model on the pairs, and caches the outputs in the output directory."""

    def __init__(self, models: MultimodalModels, dataset: AuditDataset) -> None:
        config, context = models.config, models.context
        self.models = models
        self.pairs: list[Pair] = list(dataset.records)
        self.units = dataset.units
        self.seed = config.seed
        self.prompt = config.prompt or DEFAULT_CAPTION_PROMPT
        word_count = np.quantile([len(WORD_PATTERN.findall(pair.text)) for pair in self.pairs], 0.9)
        self.max_tokens = int(
            np.clip(
                CAPTION_TOKENS_PER_WORD * word_count + 2, MIN_CAPTION_TOKENS, MAX_CAPTION_TOKENS
            )
        )
        self.auxiliary_models = AuxiliaryModels(
            config.auxiliary_models, models.model_config, config.seed
        )
        self._cache = context.open_cache(f"image-{version('leakmeter')}")
        # For outputs of the user's code and of auxiliary models, which no key fully determines.
        self._resume_cache = context.open_cache(f"image-run-{version('leakmeter')}", has_ttl=True)

    def build_signals(
        self, requested_signals: set[str], shared_arguments: Mapping[str, Any]
    ) -> tuple[PairSignals, np.ndarray]:
        """Run all models in one pass over the images, after training any shadow model.

        Args:
            requested_signals: The `wants` of the pending attacks.
            shared_arguments: The result of `MembershipFamily.get_signal_arguments`.

        Returns:
            The signals, and each image's output of `extract_appearance_features`.
        """
        models, arguments = self.models, dict(shared_arguments)
        train_mask = sample_stratified_half(
            np.zeros(len(self.pairs), int), self.units, np.random.default_rng([self.seed, 9])
        )
        requests = {"target_reading": (models.local_model, requested_signals)}
        if models.reference:
            requests["reference_reading"] = models.reference, requested_signals & {"states"}
        if "match" in requested_signals:
            encoder = load_local_vision_model(
                self.auxiliary_models.model_names["match"],
                models.model_config,
                models.config.tokenizer,
            )
            requests["encoder_reading"] = encoder, set()
            arguments["embed_texts"] = partial(_embed_texts, cast("DualEncoder", encoder))
        if "shadow" in requested_signals:
            arguments["shadow_reading"] = self._train_shadow_model(train_mask, requested_signals)
        jobs = {
            "appearance": ImageSignalJob(extract_appearance_features, "appearance"),
            **{name: self.create_job(*request) for name, request in requests.items()},
        }
        outputs = run_image_jobs(self.pairs, jobs, self._cache, models.context.progress)
        arguments |= {
            name: Reading(self.pairs, signal_names, outputs[name])
            for name, (_, signal_names) in requests.items()
        }
        signals = PairSignals(pairs=self.pairs, shadow_train_mask=train_mask, **arguments)
        return signals, outputs["appearance"]["appearance"]

    def clear_resume_caches(self) -> None:
        """Delete the cache entries and logged responses that serve only to resume this run."""
        self._resume_cache.clear()
        if self.models.chat_session:
            self.models.chat_session.clear_cache()

    def create_endpoint_extractor(self, signal_names: Collection[str]) -> EndpointSignalExtractor:
        """Return the extractor of a target that is an endpoint."""
        assert self.models.chat_session is not None
        return EndpointSignalExtractor(
            self.models.chat_session, signal_names, self.prompt, self.max_tokens
        )

    def create_job(
        self, model: LocalVisionModel | None, signal_names: Collection[str] = ()
    ) -> ImageSignalJob:
        """Return the job that extracts `signal_names` from `model`, or if None the endpoint."""
        if model is None:
            return ImageSignalJob(self.create_endpoint_extractor(signal_names), cache_key=None)
        from leakmeter.models.vision.base import DualEncoder  # It imports torch.

        cache_key = [sorted(signal_names), model.fingerprint]
        if isinstance(model, DualEncoder):
            return ImageSignalJob(DualEncoderSignalExtractor(model, signal_names), cache_key, model)
        paraphrases = self._paraphrase_texts() if "paraphrase" in signal_names else {}
        settings = self.prompt, self.max_tokens, self.seed, paraphrases
        return ImageSignalJob(
            VisionLanguageSignalExtractor(model, signal_names, *settings),
            [*cache_key, *settings],
            model,
        )

    def _train_shadow_model(self, train_mask: np.ndarray, requested_signals: set[str]) -> Reading:
        """Train a shadow model on the pairs at `train_mask`. Only its outputs are cached."""
        models = self.models
        signal_names = requested_signals & CAPTION_SAMPLING_SPECS.keys()
        train_function = resolve_train_function(models.config)
        trainer_key: object
        if train_function is None and models.reference:
            trainer_key, cache = models.reference.fingerprint, self._cache
        else:
            trainer_key = models.context.output_directory and compute_object_fingerprint(
                train_function
            )
            cache = self._resume_cache if trainer_key else OutputCache()

        def compute_outputs(model: LocalVisionModel) -> dict[str, np.ndarray]:
            jobs = {"shadow": self.create_job(model, signal_names)}
            return run_image_jobs(self.pairs, jobs, cache, models.context.progress)["shadow"]

        trainer = VisionLanguageTrainer(models, self.prompt, train_function)
        settings = [sorted(signal_names), self.prompt, self.seed]
        key = ascii([trainer_key, train_mask.tobytes(), settings, self.pairs])
        result = train_reference_models(
            ReferenceTrainingJob(trainer, RecordDataset.from_records(self.pairs), compute_outputs),
            [train_mask],
            self.seed,
            CachedJobRunner(
                cache=cache.with_namespace(sha256(key.encode()).hexdigest()[:32]),
                # Training and the image pass show their own progress bars.
                progress=ProgressReporter(quiet=True),
            ),
            tolerate_failures=False,
            derive_seed=lambda seed, _: seed,
        )
        return Reading(self.pairs, signal_names, result.outputs[0])

    def _paraphrase_texts(self) -> dict[str, str]:
        """Map each distinct text to a copy whose second half is paraphrased."""
        words_by_text = {text: text.split() for text in sorted({pair.text for pair in self.pairs})}
        paraphrases = self._resume_cache.get_or_transform_texts(
            [self.auxiliary_models.model_names["paraphrase"], self.seed],
            [" ".join(words[len(words) // 2 :]) for words in words_by_text.values()],
            self.auxiliary_models.generate_paraphrases,
        )
        return {
            text: " ".join([*words[: len(words) // 2], paraphrase])
            for (text, words), paraphrase in zip(words_by_text.items(), paraphrases, strict=True)
        }


def _embed_texts(encoder: DualEncoder, texts: list[str]) -> np.ndarray:
    batches = RecordDataset.from_records(texts).iter_batches(32)
    return np.vstack([encoder.embed_texts(batch)[0] for batch in batches])
