"""Reading image-text pairs from Hugging Face's ImageFolder layout, or from memory."""

import hashlib
import io
import os
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image, ImageOps

from leakmeter.data.files import TextDecoder, format_source_location, get_source_path
from leakmeter.data.normalization import find_column, normalize_name
from leakmeter.data.texts.reader import RawEntry, read_entries
from leakmeter.errors import (
    InputError,
    format_name_list,
    format_redacted_cells,
    prefix_errors,
    wrap_errors,
)
from leakmeter.runtime.storage import hash_file

MAX_PIXELS = 80_000_000
IMAGE_METADATA_FILE_NAMES = [
    f"metadata.{suffix}" for suffix in ("jsonl", "csv", "parquet", "tsv", "xlsx")
]
_IMAGE_NAME = re.compile(r"(?i)\.(jpe?g|png|webp)$")
_JSON_IMAGE_FIELD = re.compile(r'(?i)"(file_?name|image)"\s*:\s*"[^"]*\.(jpe?g|png|webp)"')
_IMAGE_REFERENCE = re.compile(r'(?i)\.(jpe?g|png|webp)[",;\t\n]')
_FIELD_ALIASES = {
    "image": ("filename", "imagefilename", "image", "imagepath"),
    "text": ("text", "caption", "answer", "response", "completion", "description", "captions"),
    "others": ("captions", "texts"),
    "prompt": ("prompt", "question", "instruction"),
}


@dataclass(frozen=True)
class Pair:
    """An image with its text.

    Attributes:
        digest: The SHA-256 of the image, which is equal for copies of a file under any name.
        captions: The text that training used, followed by any other correct captions.
        prompt: The question or instruction that the text answers, if any.
        source: The image's path, or the image itself.
    """

    digest: str
    captions: tuple[str, ...]
    prompt: str | None
    source: Path | Image.Image = field(compare=False, repr=False)

    @property
    def text(self) -> str:
        return self.captions[0]

    def __str__(self) -> str:
        return "\n".join(filter(None, (self.prompt, self.text)))

    def decode_image(self) -> Image.Image:
        """Return the EXIF-oriented image in RGB or RGBA. The model's processor handles alpha."""
        if isinstance(self.source, Image.Image):
            return _convert_to_rgb(self.source)
        with _open_image(self.source) as image:
            ImageOps.exif_transpose(image, in_place=True)
            return _convert_to_rgb(image)


def is_image_text_source(source: Any, *, expected: bool) -> bool:
    """Return whether `source` holds image-text pairs.

    Args:
        source: A path, or records in memory.
        expected: Whether the model takes images. If not, a file that only mentions an image name
            does not count.
    """
    if (path := get_source_path(source)) and path.is_dir():
        is_image = [
            bool(_IMAGE_NAME.search(file.name)) for file in path.iterdir() if file.is_file()
        ]
        return _find_metadata_file(path) is not None or 3 * sum(is_image) > len(is_image)
    if path:
        with suppress(OSError), path.open(errors="replace") as file:
            pattern = _IMAGE_REFERENCE if expected else _JSON_IMAGE_FIELD
            return _find_metadata_file(path) is not None or bool(pattern.search(file.read(4096)))
        return False
    source = source.head(1).to_dict("records") if isinstance(source, pd.DataFrame) else source
    is_list = isinstance(source, list) or type(source).__name__ == "Dataset"
    first_record: Any = source[0] if is_list and len(source) else None
    if isinstance(first_record, Mapping):
        first_record = (first_record.get(_find_field(first_record, "image")),)
    image = first_record[0] if isinstance(first_record, tuple | list) and first_record else None
    return (
        isinstance(image, Image.Image | np.ndarray)
        or (isinstance(image, Mapping) and "bytes" in image)
        or bool(_IMAGE_NAME.search(str(image)))
    )


def read_image_text_pairs(
    source: Any,
    role: str,
    header_hints: Sequence[object] = (),
    text_column: str | None = None,
    *,
    decoder: TextDecoder | None = None,
) -> tuple[list[Pair], list[RawEntry], set[str]]:
    """Read one input like `read_text_records`, without decoding any image.

    Returns:
        The pairs, the raw entries, and the names of the fields that the pairs came from.
    """
    path = get_source_path(source)
    directory = Path()
    with prefix_errors(format_source_location(role, source)):
        if path:
            if (source := _find_metadata_file(path) or (path if path.is_file() else None)) is None:
                raise InputError(
                    "there is no metadata.jsonl or metadata.csv. Add one, with file_name and text.",
                    code="missing-image-metadata",
                )
            directory = source.parent
        elif not isinstance(source, pd.DataFrame):
            source = [
                {"image": item[0], "text": item[1]} if isinstance(item, tuple | list) else item
                for item in source
            ]
        expected_names = [
            *chain.from_iterable(_FIELD_ALIASES.values()),
            *(name for name in (text_column, *header_hints) if type(name) is str),
        ]
        entries = read_entries(source, expected_names, decoder or TextDecoder())
        names = dict.fromkeys(name for entry in entries for name in entry)
        fields = {field_role: _find_field(names, field_role) for field_role in _FIELD_ALIASES}
        if text_column:
            fields["text"] = find_column(text_column, names)
        if fields["image"] is None or fields["text"] is None:
            raise InputError(
                f"each record needs a file_name and a text, but has {format_name_list(names)}. "
                "Name the text's column with --text-column.",
                code="missing-image-or-text-column",
            )
        pairs = []
        for record_number, entry in enumerate(entries, start=1):
            with prefix_errors(f"record {record_number}"):
                values = {key: entry.get(name or "") for key, name in fields.items()}
                pairs.append(_build_pair(values, directory))
    return pairs, entries, set(filter(None, fields.values()))


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # Pillow would cut 16-bit grayscale off at 255.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image.convert("RGBA" if image.has_transparency_data else "RGB")


@contextmanager
def _open_image(source: Path | bytes) -> Iterator[Image.Image]:
    name = f"the image {source}" if isinstance(source, Path) else "the image"
    if isinstance(source, Path) and not os.path.isfile(source):  # noqa: PTH113
        if not _IMAGE_NAME.search(source.name):  # It may be a record's text in the wrong column.
            name = f"the image, {format_redacted_cells([source.name])},"
        raise InputError(f"{name} is missing.", code="image-not-found")
    with (
        wrap_errors(
            f"{name} cannot be read",
            "Replace it with a complete JPEG, PNG or WebP file, or remove its record.",
            code="unreadable-image",
        ),
        warnings.catch_warnings(action="ignore"),
        Image.open(
            source if isinstance(source, Path) else io.BytesIO(source),
            formats=("JPEG", "PNG", "WEBP"),
        ) as image,
    ):
        if image.width * image.height > MAX_PIXELS:
            raise InputError(
                f"{name} has over {MAX_PIXELS:,} pixels. Scale it down.", code="image-too-large"
            )
        yield image


def _find_metadata_file(path: Path) -> Path | None:
    files = path.iterdir() if path.is_dir() else [path]
    files_by_name = {file.name.lower(): file for file in files}
    return next(
        (files_by_name[name] for name in IMAGE_METADATA_FILE_NAMES if name in files_by_name), None
    )


def _find_field(entry: Mapping[str, Any], field_role: str) -> str | None:
    by_key = {normalize_name(name): name for name in entry}
    return next((by_key[name] for name in _FIELD_ALIASES[field_role] if name in by_key), None)


def _build_pair(values: dict[str, Any], directory: Path) -> Pair:
    source = values["image"]
    if isinstance(source, Mapping):  # The image format of Hugging Face datasets.
        source = source.get("bytes") or source.get("path")
    source = Image.fromarray(source) if isinstance(source, np.ndarray) else source
    if isinstance(source, Image.Image):
        digest = hashlib.sha256(repr(source.size).encode() + source.tobytes()).hexdigest()
    elif isinstance(source, bytes):
        with _open_image(source):
            digest, source = hashlib.sha256(source).hexdigest(), Image.open(io.BytesIO(source))
    else:
        source = directory / str(source or "").strip().replace("\\", "/")
        with _open_image(source):
            digest = hash_file(source)
    texts = (
        text
        for field_role in ("text", "others")
        for text in np.ravel(np.array(values[field_role], object))
    )
    captions = tuple(dict.fromkeys(str(text) for text in texts if text is not None))
    prompt = str(values["prompt"] or "").replace("<image>", "").strip()  # The template adds it.
    return Pair(digest, captions or ("",), prompt or None, source)
