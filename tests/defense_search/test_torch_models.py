"""The defense search on torch and language models, with the user's `train` and `settings`."""

import re
from pathlib import Path

import tiny_language
import torch
from sample_tables import make_noisy_splits
from torch import nn

import leakmeter
from leakmeter.models.config import ModelConfig
from leakmeter.models.registry import load_model


def test_torch_model_is_swept_over_settings_and_saved(tmp_path):
    def train(X, y, seed, steps=150):
        network = nn.Sequential(nn.Linear(10, 64), nn.ReLU(), nn.Linear(64, 2))
        optimizer = torch.optim.Adam(network.parameters(), 0.03)
        features, labels = torch.tensor(X).float(), torch.tensor(y)
        for _ in range(steps):
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(features), labels).backward()
            optimizer.step()
        return network

    splits = make_noisy_splits(400)
    torch.manual_seed(0)
    report = leakmeter.defend(
        train(*splits[0], 0),
        *splits,
        train=train,
        settings=["steps=50,8"],
        references=4,
        jobs=1,
        out=tmp_path,
    )
    assert report.result.recommended_candidate.code == "model = train(..., steps=8)"
    saved_model = load_model(tmp_path / "defended.pt", ModelConfig(trust_pickle=True)).model
    assert isinstance(saved_model, nn.Module)


def test_documented_fine_tuning_example_reduces_leakage(language_directory):
    markdown = (Path(__file__).parents[2] / "docs/defend.md").read_text("utf-8")
    namespace = {
        "BASE": str(language_directory / "base"),
        "tuned": language_directory / "tuned",
        "leakmeter": leakmeter,
        "texts_in": tiny_language.MEMBERS,
        "texts_out": tiny_language.NON_MEMBERS,
    }
    exec(re.findall(r"```python\n(.*?)```", markdown, re.DOTALL)[1], namespace)
    result = namespace["report"].result
    assert [candidate.status for candidate in result.candidates] == ["attacked"] * 4
    original_auc, *defended_aucs = (
        candidate.standing.leakage.auc.value for candidate in result.candidates
    )
    assert max(defended_aucs) < original_auc - 0.1
    assert result.slices.results[-1].title == "all records"
