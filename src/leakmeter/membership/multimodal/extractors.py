"""Extracting each model's signals in one batched pass, which decodes every image once."""

import base64
import io
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageEnhance, ImageOps

from leakmeter.data.images import Pair
from leakmeter.models.chat.base import ChatRequest
from leakmeter.models.chat.session import ResponseCollector
from leakmeter.models.token_scores import TokenScorer
from leakmeter.runtime.cache import OutputCache
from leakmeter.runtime.context import ProgressReporter

if TYPE_CHECKING:
    from leakmeter.models.vision.base import DualEncoder
    from leakmeter.models.vision.generative import VisionLanguageModel

IMAGE_BATCH_SIZE = 8
DEFAULT_CAPTION_PROMPT = "Describe this image."
CAPTION_TEMPERATURES = (0.1, 0.5, 1.0, 1.6)
REPEATED_CAPTION_COUNT = 5
CAPTION_RENYI_FRACTION = 0.1
MAX_CAPTION_CHARACTERS = 2000
THUMBNAIL_SIDE_PIXELS = 8
AUGMENTED_SIDE_PIXELS = 512
MAX_LOSSLESS_PIXELS = 1_000_000
CAPTION_SAMPLING_SPECS = {
    "greedy": [(0.0, 0)],
    "cold": [(CAPTION_TEMPERATURES[0], 0)],
    "hot": [(CAPTION_TEMPERATURES[-1], 0)],
    "temperatures": [(temperature, 0) for temperature in CAPTION_TEMPERATURES],
    "repeats": [(1.0, sample_index) for sample_index in range(REPEATED_CAPTION_COUNT)],
}
"""The captions behind each name in `wants`, as (temperature, sample index). Attacks share them."""
ImageBatch = Sequence[Image.Image]


@dataclass(frozen=True)
class DualEncoderSignalExtractor:
    """Embeds each image and its text, and on request augmented copies of the image."""

    model: DualEncoder
    requested_signals: Collection[str]

    def __call__(self, pairs: Sequence[Pair], images: ImageBatch) -> dict[str, np.ndarray]:
        _, first_indices, inverse = np.unique(
            [pair.digest for pair in pairs], return_index=True, return_inverse=True
        )
        distinct_images = [images[index] for index in first_indices.tolist()]
        image_vectors, image_states = (
            array[inverse] for array in self.model.embed_images(distinct_images)
        )
        text_vectors, text_states = self.model.embed_texts([pair.text for pair in pairs])
        outputs = {
            "image": image_vectors,
            "text": text_vectors,
            "fit": np.sum(image_vectors * text_vectors, axis=1),
        }
        if "states" in self.requested_signals:
            from leakmeter.models.vision.base import pad_and_concatenate

            outputs["states"] = pad_and_concatenate([image_states, text_states])
        if "transformed" in self.requested_signals:
            augmented_vectors = np.stack(
                [self.model.embed_images(augment_image(image))[0] for image in distinct_images]
            )
            outputs["transformed"] = np.einsum(
                "nkd,nd->nk", augmented_vectors[inverse], text_vectors
            )
        return outputs


@dataclass(frozen=True)
class VisionLanguageSignalExtractor:
    """Scores each pair's text, and generates all requested captions of its image in one batch."""

    model: VisionLanguageModel
    requested_signals: Collection[str]
    prompt: str
    max_tokens: int
    seed: int
    paraphrases: Mapping[str, str] = field(default_factory=dict)

    def __call__(self, pairs: Sequence[Pair], images: ImageBatch) -> dict[str, np.ndarray]:
        rows = list(map(self._extract_row, pairs, images, strict=True))
        return {name: np.array([row[name] for row in rows]) for name in rows[0]}

    def _extract_row(self, pair: Pair, image: Image.Image) -> dict[str, ArrayLike]:
        with self.model.condition_on_image(image, pair.prompt or self.prompt) as conditioned:
            row = self._score_text(conditioned, pair.text)
            if specs := get_sampling_specs(self.requested_signals):
                rng = np.random.default_rng([self.seed, int(pair.digest[:8], 16)])
                row["captions"], entropies = conditioned.generate_texts(
                    [temperature for temperature, _ in specs], self.max_tokens, rng
                )
                row["renyi"] = compute_top_fraction_mean(entropies, CAPTION_RENYI_FRACTION)
        return row

    def _score_text(self, scorer: TokenScorer[Sequence[str]], text: str) -> dict[str, ArrayLike]:
        tokens = scorer.score_tokens([text])
        log_p = tokens["log_p"]
        row: dict[str, ArrayLike] = {"fit": float(log_p.mean())}
        if "states" in self.requested_signals:
            row["states"] = tokens["states"][0]
        if "paraphrase" in self.requested_signals:
            variant_log_p = scorer.score_tokens([self.paraphrases[text]])["log_p"]
            start = len(log_p) // 2
            row["paraphrase_gap"] = float(
                log_p[start:].mean() - variant_log_p[min(start, len(variant_log_p) - 1) :].mean()
            )
        return row


@dataclass(frozen=True)
class EndpointSignalExtractor:
    """Sends each image to a chat endpoint, once for each requested caption."""

    response_collector: ResponseCollector
    requested_signals: Collection[str]
    prompt: str
    max_tokens: int

    def __call__(self, pairs: Sequence[Pair], images: ImageBatch) -> dict[str, np.ndarray]:
        responses = self.response_collector.get_responses(self.build_requests(pairs, images))
        captions = [response.text[:MAX_CAPTION_CHARACTERS].strip() for response in responses]
        return {"captions": np.array(captions).reshape(len(pairs), -1)}

    def build_requests(self, pairs: Sequence[Pair], images: ImageBatch) -> list[ChatRequest]:
        """Return each pair's requests, in the order of `get_sampling_specs`."""
        return [
            ChatRequest(
                pair.prompt or self.prompt, self.max_tokens, temperature, index, pair.digest, url
            )
            for pair, url in zip(pairs, map(_encode_data_url, images), strict=True)
            for temperature, index in get_sampling_specs(self.requested_signals)
        ]


@dataclass(frozen=True)
class ImageSignalJob:
    """A signal extractor whose outputs are cached by batch.

    Attributes:
        extractor: Returns arrays with a row per pair.
        cache_key: Everything but the pairs that determines the outputs. None disables caching.
        model: The extractor's local model. Its `encoded_image_count` is cached with the outputs,
            so that a resumed run reports the same count.
    """

    extractor: Callable[[Sequence[Pair], ImageBatch], dict[str, np.ndarray]]
    cache_key: object
    model: DualEncoder | VisionLanguageModel | None = None

    def compute_outputs(
        self,
        pairs: Sequence[Pair],
        decode_image: Callable[[str], Image.Image],
        output_cache: OutputCache,
    ) -> dict[str, np.ndarray]:
        """Return the outputs for `pairs`. `decode_image(digest)` is called only on a cache miss."""
        initial_count = self._query_count

        def extract_outputs() -> dict[str, np.ndarray]:
            outputs = self.extractor(pairs, [decode_image(pair.digest) for pair in pairs])
            return outputs | {"query_count": np.array(self._query_count - initial_count)}

        output_cache = OutputCache() if self.cache_key is None else output_cache
        outputs = output_cache.get_or_compute([self.cache_key, pairs], extract_outputs)
        query_count = int(outputs.pop("query_count"))
        if self.model:
            self.model.encoded_image_count = initial_count + query_count
        return outputs

    @property
    def _query_count(self) -> int:
        return self.model.encoded_image_count if self.model else 0


def run_image_jobs(
    pairs: Sequence[Pair],
    jobs: Mapping[str, ImageSignalJob],
    output_cache: OutputCache,
    progress: ProgressReporter,
) -> dict[str, dict[str, np.ndarray]]:
    """Run every job on every pair, holding at most `IMAGE_BATCH_SIZE` decoded images at once.

    Args:
        pairs: The image-text pairs. They are batched by image, regardless of their order.
        jobs: The jobs, by name.
        output_cache: The cache of each job's outputs for each batch.
        progress: Shows the progress bar.

    Returns:
        Each job's outputs, in the order of `pairs`.
    """
    image_ids = np.unique([pair.digest for pair in pairs], return_inverse=True)[1]
    order = np.lexsort((np.array([repr(pair) for pair in pairs], dtype=object), image_ids))
    batches = np.split(order, np.flatnonzero(np.diff(image_ids[order] // IMAGE_BATCH_SIZE)) + 1)
    batch_outputs: dict[str, list[dict[str, np.ndarray]]] = {name: [] for name in jobs}
    with progress.show_bar("Reading the images", len(batches)) as advance:
        for rows in batches:
            batch = [pairs[row] for row in rows]
            decode_image = _create_cached_decoder(batch)
            for name, job in jobs.items():
                batch_outputs[name].append(job.compute_outputs(batch, decode_image, output_cache))
            advance()
    inverse = np.argsort(order)
    return {
        name: {key: np.concatenate([part[key] for part in parts])[inverse] for key in parts[0]}
        for name, parts in batch_outputs.items()
    }


def get_sampling_specs(signal_names: Collection[str]) -> list[tuple[float, int]]:
    """Return the distinct (temperature, sample index) pairs of `signal_names`, in sorted order."""
    return sorted({spec for name in signal_names for spec in CAPTION_SAMPLING_SPECS.get(name, ())})


def extract_appearance_features(
    _pairs: Sequence[Pair], images: ImageBatch
) -> dict[str, np.ndarray]:
    """Return model-free features for controls: dimensions, sharpness, colors and a thumbnail."""
    rows = []
    for image in images:
        pixels = np.asarray(image.convert("RGB").resize((64, 64), reducing_gap=2), float) / 255
        thumbnail = pixels.reshape(
            THUMBNAIL_SIDE_PIXELS, -1, THUMBNAIL_SIDE_PIXELS, 64 // THUMBNAIL_SIDE_PIXELS, 3
        ).mean(axis=(1, 3))
        colors = [np.histogram(pixels[..., channel], 8, (0, 1))[0] / 1024 for channel in range(3)]
        texture = [10 * np.abs(np.diff(pixels, axis=axis)).mean() for axis in range(3)]
        rows.append(
            np.hstack(
                [np.log2(image.size), len(image.mode), texture, *colors, thumbnail.ravel() / 4]
            )
        )
    return {"appearance": np.array(rows, np.float32)}


def get_thumbnails(image_features: np.ndarray) -> np.ndarray:
    """Return the thumbnail columns of `extract_appearance_features`'s output, scaled to [0, 1]."""
    return 4 * image_features[:, -3 * THUMBNAIL_SIDE_PIXELS**2 :]


def augment_image(image: Image.Image) -> list[Image.Image]:
    """Return flipped, cropped, rotated and desaturated copies of `image`."""
    # A photograph can have a hundred times the pixels of a dual encoder's input.
    image = image.reduce(max(1, min(image.size) // AUGMENTED_SIDE_PIXELS))
    return [
        ImageOps.mirror(image),
        ImageOps.crop(image, border=min(image.size) // 10),
        image.rotate(10, Image.Resampling.BILINEAR),
        ImageEnhance.Color(image).enhance(0.4),
    ]


def compute_top_fraction_mean(values: np.ndarray, fraction: float) -> float:
    """Return the mean of the largest `fraction` of `values`, or of the largest value at least."""
    return float(np.sort(values)[-max(1, int(fraction * len(values))) :].mean())


def _create_cached_decoder(pairs: Sequence[Pair]) -> Callable[[str], Image.Image]:
    pair_by_digest = {pair.digest: pair for pair in pairs}
    return cache(lambda digest: pair_by_digest[digest].decode_image())


def _encode_data_url(image: Image.Image) -> str:
    is_lossless = image.width * image.height <= MAX_LOSSLESS_PIXELS or image.mode == "RGBA"
    image_format = "png" if is_lossless else "jpeg"
    image.save(buffer := io.BytesIO(), image_format, quality=95)
    return f"data:image/{image_format};base64,{base64.b64encode(buffer.getvalue()).decode()}"
