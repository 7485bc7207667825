"""A corrupt report, surrogate or canary manifest is either rejected or still consistent."""

import json
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from fuzzing import corrupt_bytes, limit_examples, mutate_json
from hypothesis import given
from hypothesis import strategies as st

from leakmeter import InputError, Report, Surrogate
from leakmeter.data_extraction.canaries import CanaryManifest

pytestmark = pytest.mark.unit

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(scope="module")
def module_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


@limit_examples(10)
@given(st.data())
@pytest.mark.parametrize("kind", ["report", "memorization", "extraction", "inversion"])
def test_mutated_report_is_rejected_or_printable(module_directory, kind, data):
    directory = shutil.copytree(
        FIXTURES / f"{kind}-v1", module_directory / kind, dirs_exist_ok=True
    )
    document = json.loads((directory / "report.json").read_bytes())
    (directory / "report.json").write_text(json.dumps(data.draw(mutate_json(document))))
    with suppress(InputError):
        assert str(Report.load(directory))


@limit_examples(30)
@given(corrupt_bytes((FIXTURES / "extraction-v1" / "copy.npz").read_bytes()))
def test_corrupt_surrogate_is_rejected_or_predicts_identically(module_directory, content):
    (path := module_directory / "copy.npz").write_bytes(content)
    original = Surrogate.load(FIXTURES / "extraction-v1" / "copy.npz")
    rows = original.domain.coding.decode_points(original.domain.center[None])
    with suppress(InputError):
        np.testing.assert_array_equal(
            Surrogate.load(path).predict_outputs(rows), original.predict_outputs(rows)
        )


@limit_examples(30)
@given(mutate_json(json.loads((FIXTURES / "memorization-v1" / "canaries.json").read_bytes())))
def test_mutated_canary_manifest_is_rejected_or_contains_its_secrets(module_directory, document):
    (path := module_directory / "canaries.json").write_text(json.dumps(document))
    with suppress(InputError):
        manifest = CanaryManifest.load(path)
        assert len(manifest.texts) == len(manifest.canaries)
        assert all(canary.secret in str(manifest.texts) for canary in manifest.canaries)
