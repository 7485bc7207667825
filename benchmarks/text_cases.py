"""Language models with known members. They are trained without leakmeter's code, and cached."""

import json
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tiny_models
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL_IDS = {
    "distilgpt2": "distilbert/distilgpt2",
    "pythia-70m": "EleutherAI/pythia-70m",
    "pythia-160m": "EleutherAI/pythia-160m",
}
PASSAGE_WORD_COUNT = 64


def load_passages(data_directory: Path, *file_stems: str) -> list[str]:
    """Return the first `PASSAGE_WORD_COUNT` words of each WikiText-2 paragraph of that length."""
    texts = ((data_directory / f"wikitext2/{stem}.txt").read_text("utf-8") for stem in file_stems)
    paragraphs = (line.split() for text in texts for line in text.splitlines())
    passages = (
        " ".join(words[:PASSAGE_WORD_COUNT])
        for words in paragraphs
        if len(words) >= PASSAGE_WORD_COUNT
    )
    return list(dict.fromkeys(passages))


def sample_disjoint_sets(records: list, set_size: int, seed: int = 0) -> tuple[list, list]:
    shuffled = [records[index] for index in np.random.default_rng(seed).permutation(len(records))]
    return shuffled[:set_size], shuffled[set_size : 2 * set_size]


def load_model(name: str | Path):
    """Return a causal language model in float32, and its tokenizer."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), tokenizer


def train_one_epoch(base_model: str, texts: list[str], seed: int = 0):
    """Fine-tune all weights with the Trainer's defaults: AdamW, 5e-5, linear decay, batch of 8."""
    torch.manual_seed(seed)
    model, tokenizer = load_model(base_model)
    batches = torch.randperm(len(texts)).split(8)
    optimizer = torch.optim.AdamW(model.train().parameters(), 5e-5, weight_decay=0, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(batches))
    for indices in batches:
        batch = tokenizer([texts[index] for index in indices], padding=True, return_tensors="pt")
        labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
        model(**batch, labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return model.eval(), tokenizer


def train_dpo(base_model: str, pairs: list[dict], trainer_directory: Path):
    """Train for one epoch with TRL's DPO."""
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    model, tokenizer = load_model(base_model)
    config = DPOConfig(
        str(trainer_directory), num_train_epochs=1, learning_rate=2e-5, beta=0.1, bf16=False,
        use_cpu=True, gradient_checkpointing=False, save_strategy="no", report_to="none",
    )  # fmt: skip
    dataset = Dataset.from_list(pairs)
    DPOTrainer(model, args=config, train_dataset=dataset, processing_class=tokenizer).train()
    return model, tokenizer


def compute_reward(response: str, pair: dict) -> float:
    """Return the word recall of the chosen answer in `response`, minus that of the rejected one."""
    response_words = set(response.lower().split())
    chosen_recall, rejected_recall = (
        len(words & response_words) / len(words)
        for words in (set(pair[key].lower().split()) for key in ("chosen", "rejected"))
    )
    return chosen_recall - rejected_recall


def train_ppo(base_model: str, pairs: list[dict]):
    """Train for one epoch of clipped policy gradient with a KL penalty, two steps per rollout."""
    torch.manual_seed(0)
    (model, tokenizer), (initial_policy, _) = load_model(base_model), load_model(base_model)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-5, fused=True)
    response_length = 16

    def compute_log_probs(policy, token_ids, mask):
        position_ids = (mask.cumsum(1) - 1).clamp(min=0)
        logits = policy(
            token_ids, attention_mask=mask, position_ids=position_ids,
            logits_to_keep=response_length + 1,
        ).logits  # fmt: skip
        response_ids = token_ids[:, -response_length:, None]
        return logits[:, :-1].log_softmax(-1).gather(2, response_ids)[..., 0]

    for start in range(0, len(pairs), 16):
        batch = pairs[start : start + 16]
        prompts = [pair["prompt"] for pair in batch]
        inputs = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
        with torch.no_grad():
            token_ids = model.generate(
                **inputs, do_sample=True, top_k=0, min_new_tokens=response_length,
                max_new_tokens=response_length, pad_token_id=tokenizer.eos_token_id,
            )  # fmt: skip
            mask = torch.nn.functional.pad(inputs.attention_mask, (0, response_length), value=1)
            old_log_probs = compute_log_probs(model, token_ids, mask)
            kl = (old_log_probs - compute_log_probs(initial_policy, token_ids, mask)).mean(1)
        responses = tokenizer.batch_decode(token_ids[:, -response_length:])
        rewards = torch.tensor([*map(compute_reward, responses, batch, strict=True)]) - 0.05 * kl
        advantages = ((rewards - rewards.mean()) / (rewards.std() + 1e-8))[:, None]
        for _ in range(2):
            ratio = (compute_log_probs(model, token_ids, mask) - old_log_probs).exp()
            objective = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
            (-objective.mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
    return model, tokenizer


@dataclass(frozen=True)
class TextCases:
    """The texts and models of a run. With `is_tiny`, every base model is one tiny local model."""

    data_directory: Path
    cache_directory: Path
    is_tiny: bool

    @classmethod
    def from_arguments(cls, arguments: Namespace) -> TextCases:
        return cls(arguments.data_directory, arguments.cache_directory, arguments.tiny)

    def load_wikitext_sets(self) -> tuple[list[str], list[str]]:
        passages = load_passages(self.data_directory, "valid", "test")
        return sample_disjoint_sets(passages, 24 if self.is_tiny else 1000)

    def load_preference_sets(self) -> tuple[list[dict], list[dict]]:
        lines = (self.data_directory / "preference/pairs.jsonl").read_text("utf-8").splitlines()
        pairs = [pair | {"prompt": pair["prompt"] + "\n"} for pair in map(json.loads, lines)]
        return sample_disjoint_sets(pairs, len(pairs) // 2)

    def get_base_model(self, name: str) -> str:
        return tiny_models.get_causal_model_path() if self.is_tiny else MODEL_IDS[name]

    def get_or_train_model(self, cache_key: str, train_model: Callable[[], tuple]) -> Path:
        """Return the directory of the model and tokenizer that `train_model` returns."""
        directory = self.cache_directory / cache_key
        if not (directory / "tokenizer.json").exists():
            for part in train_model():
                part.save_pretrained(directory)
        return directory

    def get_tuned_model(self, name: str) -> Path:
        return self.get_or_train_model(
            f"{name}-wikitext",
            lambda: train_one_epoch(self.get_base_model(name), self.load_wikitext_sets()[0]),
        )

    def get_aligned_model(self, method: str) -> Path:
        base_model, (pairs, _) = self.get_base_model("distilgpt2"), self.load_preference_sets()
        trainers = {
            "dpo": lambda: train_dpo(base_model, pairs, self.cache_directory / "trainer"),
            "ppo": lambda: train_ppo(base_model, pairs),
        }
        return self.get_or_train_model(f"distilgpt2-{method}", trainers[method])
