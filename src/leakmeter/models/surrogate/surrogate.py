"""The results of extraction and inversion that users can load, and their .npz file formats."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal, Self

import numpy as np
from pydantic import BaseModel
from scipy.special import softmax

from leakmeter.data.dataset import Features, InputSchema, iter_row_chunks
from leakmeter.data.files import validate_uncompressed_size
from leakmeter.data.tables.domain import FeatureCodec, InputDomain
from leakmeter.errors import InputError, wrap_errors
from leakmeter.models.surrogate.predictors import SURROGATE_CLASSES_BY_NAME, SurrogateModel
from leakmeter.runtime.storage import wrap_write_errors, write_atomically

SURROGATE_FORMAT_VERSION = 1
SURROGATE_HEADER_KEY = "leakmeter-copy"
RECONSTRUCTED_ROWS_HEADER_KEY = "leakmeter-rows"
_DOMAIN_ARRAY_NAMES = ("low", "high", "whole", "center", "spread")
OutputKind = Literal["probabilities", "scores", "labels", "values"]


class _Header(BaseModel):
    """The JSON header of a surrogate file. The field names are part of the format.

    Attributes:
        form: The model's key in `SURROGATE_CLASSES_BY_NAME`.
        settings: The model's string fields.
        lists: The length of each model field that is a list of arrays.
        gives: The surrogate's `output_kind`.
    """

    version: int
    form: str
    settings: dict[str, str]
    lists: dict[str, int]
    gives: OutputKind
    classes: list[Any]
    coding: FeatureCodec
    codes: dict[int, list[float]]


@dataclass(frozen=True, eq=False, repr=False)
class Surrogate:
    """An extracted copy of a model. It accepts rows in the format of the extraction's sample.

    A missing value or an unknown category is replaced by the sample's mean or most frequent value.
    """

    domain: InputDomain
    surrogate_model: SurrogateModel
    output_kind: OutputKind
    classes: list[Any]

    @property
    def classes_(self) -> np.ndarray:
        """The classes, in the order of `predict_proba`'s columns."""
        return np.array(self.classes)

    @property
    def schema(self) -> InputSchema:
        """The input columns and the classes, so that the surrogate can itself be a target."""
        codec = self.domain.coding
        return InputSchema(
            "array" if codec.container == "sparse" else codec.container,
            codec.names if codec.container == "table" else None,
            codec.feature_count if len(codec.shape) == 1 else None,
            classes=self.classes or None,
            is_regression=self.output_kind == "values",
        )

    def predict_outputs(self, features: Features) -> np.ndarray:
        """Return the estimate of the target's output, with one column per class or value."""
        features = features if hasattr(features, "shape") else np.array(features, dtype=object)
        designs = (
            self.domain.encode_points(self.domain.features_to_points(chunk))
            for chunk in iter_row_chunks(features)
        )
        outputs = np.concatenate(
            [self.surrogate_model.predict_outputs(design) for design in designs]
        )
        return np.pad(outputs, ((0, 0), (0, max(0, len(self.classes) - outputs.shape[1]))))

    def predict(self, features: Features) -> np.ndarray:
        """Return the predicted label or value of each row of `features`."""
        outputs = self.predict_outputs(features)
        if self.output_kind == "values":
            return outputs[:, 0] if outputs.shape[1] == 1 else outputs
        return self.classes_[outputs.argmax(axis=1)]

    def predict_proba(self, features: Features) -> np.ndarray:
        """Return probabilities in the order of `classes_`. Scores are converted by softmax.

        Raises:
            InputError: If the surrogate is a regressor.
        """
        if self.output_kind == "values":
            raise InputError("This surrogate is a regressor. Use predict.", code="not-a-classifier")
        outputs = self.predict_outputs(features)
        return softmax(outputs, axis=1) if self.output_kind == "scores" else outputs

    def __repr__(self) -> str:
        model_type = type(self.surrogate_model).__name__
        return f"Surrogate({model_type}, {self.domain.coding.feature_count} features)"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the surrogate to `path`, as an .npz file that only its owner can read."""
        path = Path(path).expanduser()
        with wrap_write_errors(path.parent), write_atomically(path) as file:
            self.write_npz(file)

    def write_npz(self, file: IO[bytes]) -> None:
        """Write the surrogate to an open binary file, in the format that `load` reads."""
        fields = vars(self.surrogate_model)
        lists = {name: value for name, value in fields.items() if isinstance(value, list)}
        header = _Header(
            version=SURROGATE_FORMAT_VERSION,
            form=type(self.surrogate_model).__name__.lower(),
            settings={name: value for name, value in fields.items() if isinstance(value, str)},
            lists={name: len(value) for name, value in lists.items()},
            gives=self.output_kind,
            classes=self.classes,
            coding=self.domain.coding,
            codes=self.domain.codes,
        )
        arrays: dict[str, Any] = {
            SURROGATE_HEADER_KEY: _encode_header(header),
            **{f"domain.{name}": getattr(self.domain, name) for name in _DOMAIN_ARRAY_NAMES},
            **{name: value for name, value in fields.items() if isinstance(value, np.ndarray)},
            **{
                f"{name}.{index}": array
                for name in lists
                for index, array in enumerate(lists[name])
            },
        }
        np.savez(file, allow_pickle=False, **arrays)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a surrogate from a file. No code in the file is run.

        Args:
            path: The copy.npz of an extraction report, or a file that `save` wrote.

        Returns:
            The surrogate.

        Raises:
            InputError: If the file is unreadable, too large, or has a newer format version.
        """
        with wrap_errors(
            f"{path} is not a readable surrogate file",
            "Give the copy.npz that 'leakmeter extract' wrote.",
            code="unreadable-surrogate",
            redact=True,
        ):
            path = Path(path).expanduser()
            validate_uncompressed_size(path, advice="No surrogate file is so large.")
            with np.load(path, allow_pickle=False) as archive:
                arrays = dict(archive)
            header = _Header.model_validate_json(arrays.pop(SURROGATE_HEADER_KEY).tobytes())
            if header.version > SURROGATE_FORMAT_VERSION:
                raise InputError(
                    f"{path} has format version {header.version}, from a newer leakmeter. "
                    "Upgrade leakmeter.",
                    code="newer-surrogate-format",
                )
            domain_arrays = {name: arrays.pop(f"domain.{name}") for name in _DOMAIN_ARRAY_NAMES}
            lists = {
                name: [arrays.pop(f"{name}.{index}") for index in range(length)]
                for name, length in header.lists.items()
            }
            model = SURROGATE_CLASSES_BY_NAME[header.form](**header.settings, **lists, **arrays)
        return cls(
            InputDomain(header.coding, codes=header.codes, **domain_arrays),
            model,
            header.gives,
            header.classes,
        )


@dataclass(frozen=True, eq=False)
class ReconstructedRows:
    """The rows that an attack reconstructed, as `points` with the codec that decodes them."""

    coding: FeatureCodec
    points: np.ndarray

    @property
    def features(self) -> Features:
        """The rows in the format of the user's sample."""
        if self.coding.container in ("array", "sparse"):
            return self.points.reshape(len(self.points), *self.coding.shape)
        return self.coding.decode_points(self.points)

    def write_npz(self, file: IO[bytes]) -> None:
        """Write the rows to an open binary file, in the format that `load` reads."""
        header: dict[str, Any] = {RECONSTRUCTED_ROWS_HEADER_KEY: _encode_header(self.coding)}
        rows = self.points.reshape(len(self.points), *self.coding.shape or [-1])
        np.savez(file, allow_pickle=False, **header, rows=rows)

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read the rows that `write_npz` wrote to `path`."""
        validate_uncompressed_size(path, advice="No reconstructions are so large.")
        with np.load(path, allow_pickle=False) as archive:
            codec = FeatureCodec.model_validate_json(
                archive[RECONSTRUCTED_ROWS_HEADER_KEY].tobytes()
            )
            return cls(codec, archive["rows"].reshape(-1, codec.feature_count))


def _encode_header(header: BaseModel) -> np.ndarray:
    return np.frombuffer(header.model_dump_json().encode(), np.uint8)
