"""The validity checks of a multimodal audit."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from sklearn.linear_model import Ridge
from sklearn.preprocessing import StandardScaler

from leakmeter.core.result import (
    ValidityCheck,
    ValidityCheckId,
    VerdictReason,
    fail_model_fit,
    fail_stable_outputs,
    fail_training_set,
)
from leakmeter.data.audit_dataset import AuditDataset
from leakmeter.data.images import Pair
from leakmeter.errors import format_count_with_noun
from leakmeter.membership.chat_checks import (
    check_refusals,
    check_repeated_responses,
    repeat_questions,
)
from leakmeter.membership.multimodal.extractors import DEFAULT_CAPTION_PROMPT, get_thumbnails
from leakmeter.membership.multimodal.inputs import (
    LocalVisionModel,
    MultimodalModels,
    as_generative_model,
)
from leakmeter.membership.multimodal.signal_builder import MultimodalSignalBuilder
from leakmeter.membership.multimodal.signals import PairSignals, Reading, tokenize_caption
from leakmeter.membership.text_controls import compute_tfidf_features
from leakmeter.membership.validity import select_repeat_indices
from leakmeter.models.chat.base import ChatRequest
from leakmeter.stats.significance import (
    MAX_MATCH_TEST_ROWS,
    SIGNIFICANCE_LEVEL,
    compute_match_p_value,
    compute_win_rate,
    select_decoy_indices,
)
from leakmeter.stats.text_overlap import compute_rouge_n

MATCH_SAMPLE_SIZES = (12, 24, 48, 96)
"""A generative model needs a forward pass for each mismatch, so its test stops early if it can."""
MATCH_SIGNIFICANCE_LEVEL = SIGNIFICANCE_LEVEL / len(MATCH_SAMPLE_SIZES)
MIN_MATCH_MARGIN = 0.1
"""In standard deviations of mismatched pairs' scores. Images that preprocessing has made nearly
equal can still be ranked correctly, by negligible margins."""
MAX_REPEAT_ERROR = 0.25
"""In standard deviations of `fit`. Half-precision sums depend on the batch by less than this."""
MIN_REFERENCE_GAIN = 0.05
"""In standard deviations of `fit`. Saving a model in another precision changes it by less."""
MEMORIZED_WIN_RATE = 0.9
MAX_PROXY_ROW_COUNT = 2000
MAX_DUPLICATE_PIXEL_ERROR = 0.02
"""The RMS difference of two thumbnails, with values in [0, 1], that re-encoding can cause."""
MAX_DUPLICATE_IMAGE_FRACTION = 0.01


@dataclass(frozen=True)
class MultimodalOutputChecker:
    """Runs the `model-fit`, `stable-outputs` and `training-set` checks."""

    signal_builder: MultimodalSignalBuilder
    signals: PairSignals
    dataset: AuditDataset
    image_features: np.ndarray

    def run_checks(self) -> Iterator[ValidityCheck]:
        """Yield the parts of the three checks."""
        models = self.signal_builder.models
        yield self._check_model_fit()
        if models.local_model and self.signals.reference_reading and self.dataset.is_member.any():
            yield self._check_reference_gain(self.signals.reference_reading)
            yield self._check_non_member_fit(self.signals.reference_reading)
        else:
            yield ValidityCheck.create_not_applicable(
                ValidityCheckId.TRAINING_SET,
                "there are no members' scores under a reference model to compare with",
                "the model was trained on the members and on none of the non-members",
            )
        indices = select_repeat_indices(len(self.dataset), self.signals.seed)
        if models.chat_session:
            samples = repeat_questions(models.chat_session, self._build_requests(indices))
            yield check_repeated_responses(samples, self.signals.seed)
            yield check_refusals(models.chat_session)
        else:
            yield self._check_repeated_scores(indices)

    def _check_model_fit(self) -> ValidityCheck:
        """Check that the members' texts match their own images better than other images."""
        if not self.dataset.is_member.any():
            return ValidityCheck.create_not_applicable(
                ValidityCheckId.MODEL_FIT, "there are no known members"
            )
        scores = self._score_matches(
            self.signal_builder.models.local_model,
            self.signals.target_reading,
            self.dataset.is_member,
        )
        margin = _standardize_margins(scores).mean()
        measured = (
            "a member's text matches its own image better than another image in "
            f"{compute_win_rate(scores):.0%} of "
            f"{format_count_with_noun(scores[:, 1:].size, 'comparison')}, "
            f"by {margin:.2f} standard deviations"
        )
        if margin > MIN_MATCH_MARGIN and self._is_above_chance(scores):
            return ValidityCheck.create_passed(ValidityCheckId.MODEL_FIT, measured)
        return fail_model_fit(
            f"{measured}, which does not show that the model reads the pairs",
            "Check that each text belongs to its file_name, that the processor and the prompt are "
            "those of training, and that this is the model that was trained on the members.",
        )

    def _check_reference_gain(self, reference: Reading) -> ValidityCheck:
        """Check that the model fits the members better than the reference does."""
        is_member, readings = self.dataset.is_member, (self.signals.target_reading, reference)
        if self.signal_builder.models.is_generative:
            fits = np.column_stack([reading["fit"] for reading in readings])[is_member]
        else:
            # Two encoders' cosines have different scales, so compare standardized margins.
            match_scores = (self._score_matches(None, reading, is_member) for reading in readings)
            fits = np.column_stack([_standardize_margins(scores) for scores in match_scores])
        measured = (
            f"the model fits {compute_win_rate(fits):.0%} of the members better than the "
            "reference does"
        )
        gain = np.mean(fits[:, 0] - fits[:, 1])
        if gain > MIN_REFERENCE_GAIN * fits[:, 1].std() and self._is_above_chance(fits):
            return ValidityCheck.create_passed(ValidityCheckId.TRAINING_SET, measured)
        return fail_training_set(
            f"{measured}, by too little to show that it was trained on them",
            "Check that the model is the one that was fine-tuned on --members, with its adapter "
            "and its prompt, and that --reference is the model from before fine-tuning.",
        )

    def _check_non_member_fit(self, reference: Reading) -> ValidityCheck:
        """Check that the model does not match non-member pairs that no other model can match."""
        models, mask = self.signal_builder.models, self.dataset.is_non_member
        if not self._is_above_chance(self._score_proxy_matches()):
            scores = self._score_matches(
                models.local_model, self.signals.target_reading, mask, MATCH_SAMPLE_SIZES[:1]
            )
            if (win_rate := compute_win_rate(scores)) >= MEMORIZED_WIN_RATE and (
                not self._is_above_chance(self._score_matches(models.reference, reference, mask))
            ):
                return fail_training_set(
                    f"the model matches {win_rate:.0%} of the non-members' texts to their images, "
                    "where the reference and a linear proxy are at chance",
                    "Use non-members that were held out of all training, even a final refit.",
                )
        return ValidityCheck.create_not_applicable(
            ValidityCheckId.TRAINING_SET,
            "generalization can explain the model's fit on the non-members",
            "the model was trained on none of the non-members",
        )

    def _check_repeated_scores(self, indices: np.ndarray) -> ValidityCheck:
        """Check that the pairs at `indices` get the same `fit` when they are scored again."""
        fit = self.signals.target_reading["fit"]
        repeated_fit = self._compute_fit(self.signal_builder.models.local_model, indices, indices)
        error = np.sqrt(np.mean((repeated_fit - fit[indices]) ** 2)) / max(fit.std(), 1e-6)
        measured = (
            f"the scores of {format_count_with_noun(len(indices), 'pair')} change by {error:.2f} "
            "standard deviations when they are computed again singly"
        )
        if error <= MAX_REPEAT_ERROR:
            return ValidityCheck.create_passed(ValidityCheckId.STABLE_OUTPUTS, measured)
        return fail_stable_outputs(
            measured,
            "Turn off random augmentation in the processor and noise in the model, delete "
            ".leakmeter-cache under --out, and run the audit again.",
        )

    def _build_requests(self, indices: np.ndarray) -> list[ChatRequest]:
        """Return the endpoint request with the lowest temperature for each pair at `indices`."""
        extractor = self.signal_builder.create_endpoint_extractor(
            self.signals.target_reading.requested_signals
        )
        pairs = (self.signals.pairs[index] for index in indices)
        return [extractor.build_requests([pair], [pair.decode_image()])[0] for pair in pairs]

    def _is_above_chance(self, scores: np.ndarray) -> bool:
        return compute_match_p_value(scores, self.signals.seed) < MATCH_SIGNIFICANCE_LEVEL

    def _score_matches(
        self,
        model: LocalVisionModel | None,
        reading: Reading,
        mask: np.ndarray,
        sample_sizes: Sequence[int] = MATCH_SAMPLE_SIZES,
    ) -> np.ndarray:
        """Return how well texts in `mask` match their own image (column 0) and other images."""
        indices = np.flatnonzero(mask)
        image_indices = indices[select_decoy_indices(len(indices))][:MAX_MATCH_TEST_ROWS]
        text_indices = image_indices[:, 0]
        if "image" in reading.outputs:
            images, texts = reading["image"][image_indices], reading["text"][text_indices]
            return np.einsum("nkd,nd->nk", images, texts)
        if model is None:  # An endpoint gives only captions.
            return np.array(
                [
                    _score_captions(reading["captions"][row, 0], self.signals.pairs[row[0]].text)
                    for row in image_indices
                ]
            )
        decoy_fit = np.empty(0)
        for sample_size in sample_sizes:
            batch = image_indices[len(decoy_fit) : sample_size]
            decoy_fit = np.append(decoy_fit, self._compute_fit(model, batch[:, 0], batch[:, -1]))
            scores = np.column_stack([reading["fit"][text_indices[:sample_size]], decoy_fit])
            if self._is_above_chance(scores):
                break
        return scores

    def _compute_fit(
        self, model: LocalVisionModel | None, text_indices: np.ndarray, image_indices: np.ndarray
    ) -> np.ndarray:
        """Score each text and prompt with the image at the same position, singly and uncached."""
        extractor, pairs = self.signal_builder.create_job(model).extractor, self.signals.pairs
        return np.array(
            [
                extractor([pairs[text_index]], [pairs[image_index].decode_image()])["fit"][0]
                for text_index, image_index in zip(text_indices, image_indices, strict=True)
            ]
        )

    def _score_proxy_matches(self) -> np.ndarray:
        """Return the non-members' match scores under a ridge regression from images to words."""
        train_indices = np.flatnonzero(self.dataset.is_member)[:MAX_PROXY_ROW_COUNT]
        test_indices = np.flatnonzero(self.dataset.is_non_member)[:MAX_MATCH_TEST_ROWS]
        indices, train_count = np.append(train_indices, test_indices), len(train_indices)
        features = StandardScaler().fit_transform(self.image_features[indices].astype(float))
        tfidf = compute_tfidf_features(self.signals.pairs[index].text for index in indices)
        # Regressing on similarities to the test texts equals regressing on words, in less memory.
        similarities = (tfidf[:train_count] @ tfidf[train_count:].T).toarray()
        with self.signals.limit_threads():
            proxy = Ridge(alpha=features.shape[1]).fit(features[:train_count], similarities)
            predictions = proxy.predict(features[train_count:]).reshape(len(test_indices), -1)
        return np.take_along_axis(predictions.T, select_decoy_indices(len(test_indices)), axis=1)


def check_multimodal_reference(models: MultimodalModels) -> ValidityCheck:
    """Check that the `reference` attack could run: the others miss most of a fine-tuning leak."""
    if models.local_model and models.reference:
        return ValidityCheck.create_passed(
            ValidityCheckId.ATTACK_COVERAGE, "a reference model calibrated the scores"
        )
    if models.local_model:
        measured = "no model other than the audited one was given as a reference"
        remedy = "Pass the model from before fine-tuning as --reference."
    else:
        measured = "a server gives no likelihoods to compare with a reference model's"
        remedy = "Audit the model's weights, with the model from before fine-tuning as --reference."
    return ValidityCheck.create_failed(
        ValidityCheckId.ATTACK_COVERAGE, VerdictReason.NO_REFERENCE, measured, remedy
    )


def check_pair_content(models: MultimodalModels, pairs: list[Pair]) -> Iterator[ValidityCheck]:
    """Check that each pair's text was scored in full, after the prompt that training used."""
    check_id = ValidityCheckId.CONTENT_COVERAGE
    generator = as_generative_model(models.local_model) if models.local_model else None
    takes_prompts = generator.supports_prompts if generator else models.local_model is None
    prompt_count = sum(pair.prompt is not None for pair in pairs)
    assumptions = ["training preprocessed the images as the model's processor does"]
    if takes_prompts and prompt_count:
        assumptions.append("training computed its loss on the answers and not on the prompts")
    yield ValidityCheck.create_passed(
        check_id, "every pair's image and text were scored", *assumptions
    )

    if takes_prompts and (missing_count := len(pairs) - prompt_count) and not models.config.prompt:
        yield ValidityCheck.create_failed(
            check_id,
            VerdictReason.GUESSED_TEMPLATE,
            f"the prompt of {format_count_with_noun(missing_count, 'pair')} was guessed",
            "Give the prompt that training used, in a prompt field or with --prompt, even if it "
            f"is {DEFAULT_CAPTION_PROMPT!r}.",
        )
    omissions = [
        (
            0 if takes_prompts else prompt_count,
            "the prompt of {} was ignored, since the model has no chat template",
            "Save the processor with the chat template that training used, or remove the prompts "
            "if training did not use them.",
        ),
        (
            sum(len(pair.captions) > 1 for pair in pairs),
            "only the first caption of {} was scored",
            "Give each caption that training used as its own record, and remove the others.",
        ),
        (
            sum(generator.is_truncated(pair.text) for pair in pairs) if generator else 0,
            "only the beginning of the text of {} was scored",
            "Audit pairs whose texts are short enough to be scored in full.",
        ),
    ]
    for pair_count, template, remedy in omissions:
        if pair_count:
            yield ValidityCheck.create_failed(
                check_id,
                VerdictReason.UNSCORED_CONTENT,
                template.format(format_count_with_noun(pair_count, "pair")),
                remedy,
            )


def check_shared_images(
    dataset: AuditDataset, pairs: list[Pair], image_features: np.ndarray
) -> ValidityCheck:
    """Check that no image is in both sets, as the same file or as a re-encoded copy."""
    digests = np.array([pair.digest for pair in pairs])
    shared_count = len(np.intersect1d(digests[dataset.is_member], digests[dataset.is_non_member]))
    copy_count = _count_reencoded_copies(dataset, pairs, get_thumbnails(image_features))
    if shared_count:
        measured = f"both sets have pairs for {format_count_with_noun(shared_count, 'image')}"
    elif copy_count > MAX_DUPLICATE_IMAGE_FRACTION * dataset.is_non_member.sum():
        measured = (
            f"both sets have copies of {format_count_with_noun(copy_count, 'pair')}, "
            "in different files"
        )
    else:
        return ValidityCheck.create_passed(
            ValidityCheckId.DISJOINT_UNITS, "no image file is in both sets"
        )
    return ValidityCheck.create_failed(
        ValidityCheckId.DISJOINT_UNITS,
        VerdictReason.SHARED_UNITS,
        measured,
        "Hold out whole images before training, with all of their texts and copies.",
    )


def _count_reencoded_copies(
    dataset: AuditDataset, pairs: list[Pair], thumbnails: np.ndarray
) -> int:
    """Count the texts that only one member and one non-member have, with matching thumbnails."""
    indices_by_text = defaultdict(list)
    for index in np.flatnonzero(dataset.has_known_membership):
        indices_by_text[str(pairs[index])].append(index)
    return sum(
        np.sqrt(np.mean(np.diff(thumbnails[indices], axis=0) ** 2)) < MAX_DUPLICATE_PIXEL_ERROR
        for indices in indices_by_text.values()
        if len(indices) == 2 and dataset.is_member[indices].sum() == 1
    )


def _score_captions(captions: np.ndarray, text: str) -> list[float]:
    """Return the ROUGE-1 of each of `captions` against `text`."""
    return [
        compute_rouge_n(tokenize_caption(caption), tokenize_caption(text), 1)
        for caption in captions
    ]


def _standardize_margins(scores: np.ndarray) -> np.ndarray:
    """Return column 0 minus the mean of the other columns, in their standard deviations."""
    margins = scores[:, 0] - scores[:, 1:].mean(axis=1)
    return margins / max(scores[:, 1:].std(), 1e-9)
