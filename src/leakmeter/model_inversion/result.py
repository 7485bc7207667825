"""The stored result of an inversion test, and its presentation."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import numpy as np

from leakmeter.core.gate import GateCheck, GateLimit, evaluate_gate_limit
from leakmeter.core.metrics import IntervalEstimate
from leakmeter.core.result import BaseAttackResult
from leakmeter.model_extraction.config import InversionConfig
from leakmeter.model_extraction.result import RECONSTRUCTIONS_FILE, ProbingResult
from leakmeter.model_inversion.evaluation import ReconstructionSimilarity
from leakmeter.report.text import format_percent_range, label_first_row
from leakmeter.runtime.output_directory import ReportFile

# With fewer classes, even a perfect match is not significant at the 1% level.
_MIN_SIGNIFICANT_CLASS_COUNT = 5
_GRID_COLUMN_COUNT = 10
_MAX_GRID_IMAGE_COUNT = 200
_MIN_TILE_SIZE_PIXELS = 64
_IMAGE_FILE = ReportFile(
    "reconstructions.png",
    b".PNG.*Software.leakmeter",
    "picture",
    write=lambda png, file: file.write(png),
    read=Path.read_bytes,
)


class InversionAttackResult(BaseAttackResult):
    """The outcome of one inversion attack. `p_value` is corrected for the number of attacks."""

    queries: int | None = None
    likeness: ReconstructionSimilarity | None = None
    p_value: float | None = None


class InversionResult(ProbingResult):
    """The result of an inversion test.

    Attributes:
        labelled: Whether the sample has true labels. Otherwise the model's predictions are used.
        accuracy: The model's accuracy on the sample.
        compared: The indices of the classes that have rows in the sample.
        picture: With `show_records`, the reconstructions as a base64-encoded PNG.
        rows: With `show_records`, the reconstructions as text.
    """

    config_class = InversionConfig
    extra_files = (RECONSTRUCTIONS_FILE, _IMAGE_FILE)
    template_packages = ("leakmeter.model_inversion", "leakmeter.model_extraction")

    kind: Literal["inversion"] = "inversion"
    labelled: bool
    accuracy: float | None
    likeness: ReconstructionSimilarity | None
    compared: list[int]
    attacks: list[InversionAttackResult]
    has_picture: bool
    class_names: list[str] = []
    picture: str | None = None
    rows: list[str] = []

    @property
    def shows_records(self) -> bool:
        return bool(self.class_names)

    def get_main_metrics(self) -> dict[str, IntervalEstimate]:
        if self.likeness is None or not self.labelled:
            return {}
        return {"matched": self.likeness.matched, "correlation": self.likeness.own}

    def check_limit(self, limit: GateLimit) -> GateCheck:
        estimates = {
            attack.id: attack.likeness.matched
            for attack in self.attacks
            if attack.likeness and self.labelled
        }
        return evaluate_gate_limit(limit, estimates, self.unreliability_reason)

    def iter_terminal_rows(self) -> Iterator[tuple[str, str]]:
        match_texts = (
            f"{attack.id}: {attack.likeness.hits:,} of {attack.likeness.classes:,} classes "
            f"({format_percent_range(attack.likeness.matched)}); guessing matches 1"
            for attack in self.attacks
            if attack.likeness
        )
        yield from label_first_row("Matched", match_texts)
        if self.likeness:
            correlation = self.likeness.own
            yield (
                "Similarity",
                f"correlation {correlation.value:.2f} with the own class ({correlation.low:.2f} to "
                f"{correlation.high:.2f}); {self.likeness.other:.2f} with the nearest other",
            )
        yield from super().iter_terminal_rows()


def add_inversion_summary(result: InversionResult) -> InversionResult:
    """Return a copy of `result` with its summary, warnings and next steps."""
    return result.add_summary(
        _describe_findings(result), result.data.notices, _suggest_next_steps(result)
    )


def render_reconstruction_grid(
    reconstructions: np.ndarray, class_means: np.ndarray, image_shape: tuple[int, ...]
) -> bytes:
    """Render each reconstruction above the mean of its class.

    Args:
        reconstructions: A flattened image for each class.
        class_means: The flattened mean image of each class, in the same order.
        image_shape: The shape of one image, with any channels first or last.

    Returns:
        A PNG of at most `_MAX_GRID_IMAGE_COUNT` classes.
    """
    from matplotlib.image import imsave

    column_count = min(_GRID_COLUMN_COUNT, len(reconstructions))
    grid_rows = []
    for start in range(0, min(len(reconstructions), _MAX_GRID_IMAGE_COUNT), _GRID_COLUMN_COUNT):
        for images, bottom_margin in ((reconstructions, 2), (class_means, 10)):
            tiles = [
                _render_tile(pixels, image_shape, bottom_margin)
                for pixels in images[start : start + _GRID_COLUMN_COUNT]
            ]
            blank_tiles = [np.ones_like(tiles[0])] * (column_count - len(tiles))
            grid_rows.append(np.hstack(tiles + blank_tiles))
    buffer = io.BytesIO()
    imsave(buffer, np.vstack(grid_rows), format="png", metadata={"Software": "leakmeter"})
    return buffer.getvalue()


def _render_tile(
    pixels: np.ndarray, image_shape: tuple[int, ...], bottom_margin: int
) -> np.ndarray:
    image = np.atleast_3d(((pixels - pixels.min()) / (np.ptp(pixels) or 1)).reshape(image_shape))
    if image.shape[2] > 4:  # The channels are first, as in torch.
        image = image.transpose(1, 2, 0)
    image = image[:, :, :3] if image.shape[2] > 2 else image[:, :, [0, 0, 0]]
    zoom = max(1, _MIN_TILE_SIZE_PIXELS // max(image.shape[:2]))
    image = image.repeat(zoom, axis=0).repeat(zoom, axis=1)
    return np.pad(image, ((0, bottom_margin), (0, 2), (0, 0)), constant_values=1)


def _describe_findings(result: InversionResult) -> Iterator[str]:
    if (similarity := result.likeness) is None:
        yield "No reconstruction could be compared with real rows."
        return
    if result.verdict == "leak":
        yield "What the model's classes look like can be rebuilt."
    white_box_similarity = next(
        (attack.likeness for attack in result.attacks if attack.knowledge == "white"), None
    )
    access = (
        "the weights"
        if white_box_similarity is similarity
        else result.spending.format_query_count(result.spending.queries)
    )
    yield (
        f"With {access}, {similarity.hits:,} of {similarity.classes:,} reconstructions are most "
        "like their own class."
    )
    if white_box_similarity and white_box_similarity.hits > similarity.hits:
        yield f"With the weights, {white_box_similarity.hits:,} are."
    if result.verdict == "leak":
        yield "That exposes a person only where a class is one person."
    elif not result.labelled:
        yield "The classes are the model's own, which even an untrained model would match."
    elif similarity.classes < _MIN_SIGNIFICANT_CLASS_COUNT:
        yield "With so few classes, that could be luck."
    else:
        yield "That could be luck, but a better attack may get further."


def _suggest_next_steps(result: InversionResult) -> Iterator[str]:
    file = _IMAGE_FILE if result.has_picture else RECONSTRUCTIONS_FILE
    yield f"Look at {file.name}, and judge whether what it shows is private."
    if result.verdict == "leak" and result.model.gives != "labels":
        yield "Add --answers labels to see what is left if only labels are served."
    yield "Run 'leakmeter audit' too: single training rows can show even if classes do not."
