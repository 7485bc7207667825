"""A model adapter for `*.knn.json`: {"k": 3, "points": [[...], ...], "labels": [...]}."""

import json
from pathlib import Path
from typing import Any

from sklearn.neighbors import KNeighborsClassifier

from leakmeter.errors import wrap_errors
from leakmeter.models.config import ModelConfig
from leakmeter.models.registry import PREDICTOR, LoadedModel, load_model
from leakmeter.models.sources import resolve_model_path


class KnnJsonAdapter:
    """Loads a nearest-neighbor classifier for every command that takes a classifier."""

    kind = PREDICTOR

    def can_load(self, source: Any) -> bool:
        path = resolve_model_path(source)
        return path is not None and path.name.endswith(".knn.json")

    def load_model(self, source: Any, config: ModelConfig) -> LoadedModel:
        advice = 'It must have the keys "k", "points" and "labels".'
        with wrap_errors(f"{source} cannot be read", advice, code="invalid-knn-file", redact=True):
            fields = json.loads(Path(source).expanduser().read_bytes())
            model = KNeighborsClassifier(fields["k"]).fit(fields["points"], fields["labels"])
        # The built-in adapter of estimators supplies the `Target`, and clones reference models.
        return load_model(model, config)


ADAPTER = KnnJsonAdapter()
