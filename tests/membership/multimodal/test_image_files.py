"""Reading image directories: formats, metadata tables and invalid files."""

import json

import numpy as np
import pandas as pd
import pytest
from error_codes import raises_code
from PIL import Image, ImageOps

from leakmeter.data.images import read_image_text_pairs

pytestmark = pytest.mark.unit

PIXELS = np.random.default_rng(1).integers(256, size=(4, 4, 3), dtype=np.uint8)
IMAGE = Image.fromarray(PIXELS.repeat(4, 0).repeat(4, 1))
EXIF_ORIENTATION_TAG = 0x0112


@pytest.fixture
def image_directory(tmp_path):
    entries = [{"file_name": f"{index}.png", "text": f"caption {index}"} for index in range(5)]
    for entry in entries:
        IMAGE.save(tmp_path / entry["file_name"])
    (tmp_path / "metadata.jsonl").write_text("\n".join(map(json.dumps, entries)))
    return tmp_path


def test_every_image_mode_decodes_to_upright_color_image(tmp_path):
    image, exif = ImageOps.pad(IMAGE, (32, 16)), Image.Exif()
    grayscale = image.convert("L")
    exif[EXIF_ORIENTATION_TAG] = 6
    image.rotate(90, expand=True).save(tmp_path / "a.JPG", exif=exif, quality=100, subsampling=0)
    image.save(tmp_path / "b.webp", lossless=True)
    image.convert("RGBA").save(tmp_path / "c.png")
    image.convert("CMYK").save(tmp_path / "d.jpg", quality=100)
    grayscale.save(tmp_path / "e.png")
    Image.fromarray(np.asarray(grayscale).astype(np.uint16) * 257).save(tmp_path / "f.png")
    filenames = sorted(path.name for path in tmp_path.iterdir())
    csv_text = pd.DataFrame({"File Name": filenames, "Caption": "é; x"}).to_csv(
        sep=";", index=False
    )
    (tmp_path / "Metadata.csv").write_text(f"Export\n\n{csv_text}", "cp1252")
    pairs = read_image_text_pairs(tmp_path, "members")[0]
    assert [pair.text for pair in pairs] == ["é; x"] * 6
    for decoded_image in (pair.decode_image() for pair in pairs):
        assert decoded_image.mode in ("RGB", "RGBA")
        assert np.abs(np.asarray(decoded_image.convert("L"), int) - grayscale).max() <= 3


@pytest.mark.parametrize(
    ("filename", "corrupt_file", "code", "expected_pattern"),
    [
        ("3.png", lambda path: path.unlink(), "image-not-found", r"record 4.*3\.png"),
        ("3.png", lambda path: path.write_text("<html>"), "unreadable-image", r"3\.png"),
        (
            "3.png",
            lambda path: path.write_bytes(path.read_bytes()[:70]),
            "unreadable-image",
            r"3\.png",
        ),
        (
            "3.png",
            lambda path: Image.new("L", (99, 99)).save(path),
            "image-too-large",
            r"3\.png.*5,000",
        ),
        ("metadata.jsonl", lambda path: path.unlink(), "missing-image-metadata", "metadata.jsonl"),
        (
            "metadata.jsonl",
            lambda path: path.write_text('{"file_name": "0.png"}'),
            "missing-image-or-text-column",
            "text.column",
        ),
    ],
)
def test_invalid_file_is_named_in_error(
    filename, corrupt_file, code, expected_pattern, image_directory, monkeypatch
):
    monkeypatch.setattr("leakmeter.data.images.MAX_PIXELS", 5000)
    corrupt_file(image_directory / filename)
    with raises_code(code) as error_info:
        [pair.decode_image() for pair in read_image_text_pairs(image_directory, "members")[0]]
    error_info.match(expected_pattern)
