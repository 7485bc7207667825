"""Each attack on language models against a naive implementation of its formula."""

import math
import zlib
from collections import Counter
from functools import cache

import numpy as np
import pytest
import tiny_language
import torch
from scipy.stats import norm, rankdata
from tiny_language import (
    build_tokenizer,
    compute_expected_log_probs,
    get_base_model,
    get_tuned_model,
    run_audit,
)

from leakmeter.attacks import load_attack_catalog
from leakmeter.membership.language.attacks import recall, spv
from leakmeter.membership.language.attacks.neighbors import EMBEDDING_NOISE_SCALE
from leakmeter.membership.language.family import LanguageFamily
from leakmeter.models.language.base import SamplingConfig

MEMBERS = tiny_language.MEMBERS[:10] + tiny_language.make_sentences(2, 5, lengths=(2, 4))
NON_MEMBERS = tiny_language.NON_MEMBERS[:12]
TEXTS = MEMBERS + NON_MEMBERS


def encode_text(text):
    return build_tokenizer()(text)["input_ids"]


def compute_token_log_probs(text, model=None):
    ids = encode_text(text)
    log_probs = compute_expected_log_probs(model or get_tuned_model(), ids)
    return log_probs[np.arange(len(ids) - 1), ids[1:]]


def compute_likelihood(text, model=None, start=0):
    return compute_token_log_probs(text, model)[start:].mean()


class ScoredText:
    """A text with the target's and the reference's full next-token distributions."""

    def __init__(self, text):
        ids = encode_text(text)
        self.text, self.ids = text, ids[1:]
        self.target_log_probs = compute_expected_log_probs(get_tuned_model(), ids)
        self.reference_log_probs = compute_expected_log_probs(get_base_model(), ids)
        self.target_probs = np.exp(self.target_log_probs)
        self.target_scores = self.target_log_probs[np.arange(len(self.ids)), self.ids]
        self.reference_scores = self.reference_log_probs[np.arange(len(self.ids)), self.ids]
        self.gain = self.target_scores - self.reference_scores
        self.likelihood = self.target_scores.mean()


score_text = cache(ScoredText)


def compute_min_k_mean(values, fraction):
    return np.mean(sorted(values)[: max(1, math.floor(fraction * len(values) + 1e-9))])


def compute_min_k_plus_plus(scored):
    means = (scored.target_probs * scored.target_log_probs).sum(1)
    variances = (scored.target_probs * (scored.target_log_probs - means[:, None]) ** 2).sum(1)
    return compute_min_k_mean((scored.target_scores - means) / np.sqrt(variances), 0.2)


def compute_max_renyi(scored):
    return compute_min_k_mean(-2 * np.log(np.sqrt(scored.target_probs).sum(1)), 0.1)


def compute_dc_pdd(scored):
    counts = Counter(token for text in TEXTS for token in encode_text(text)[1:])
    smoothed_total = counts.total() + len(build_tokenizer())
    divergences = [
        -np.exp(scored.target_scores[index]) * np.log((counts[token] + 1) / smoothed_total)
        for index, token in enumerate(scored.ids)
        if token not in scored.ids[:index]
    ]
    return np.minimum(0.01, divergences).mean()


def compute_wbc(scored):
    def compute_positive_fraction(width):
        starts = range(len(scored.gain) - width + 1)
        return np.mean([scored.gain[start : start + width].sum() > 0 for start in starts])

    widths = (2, 3, 4, 6, 9, 13, 18, 25, 32, 40)
    return np.mean([compute_positive_fraction(min(width, len(scored.gain))) for width in widths])


def compute_ez(scored):
    gains = scored.gain[scored.target_log_probs.argmax(1) != scored.ids]
    return gains[gains > 0].sum() / np.abs(gains).sum() if len(gains) else 1


def compute_info_rmia(scored):
    log_ratios = scored.reference_log_probs - scored.target_log_probs
    return np.mean(scored.gain + (np.exp(scored.reference_log_probs) * log_ratios).sum(1))


def compute_wel(texts, reference):
    tokens = [
        (-score, score - reference_score, row)
        for row, text in enumerate(texts)
        for score, reference_score in zip(
            score_text(text).target_scores, compute_token_log_probs(text, reference), strict=True
        )
    ]
    scores_by_row = [[] for _ in texts]
    for group in np.array_split(np.array(sorted(tokens)), 10):
        losses, gains, rows = group.T
        z_scores = norm.ppf((rankdata(gains) - 0.5) / len(gains))
        weights = losses.mean() * (1 - norm.cdf(z_scores, gains.mean(), 2 * gains.std()))
        for score, row in zip(z_scores * weights, rows, strict=True):
            scores_by_row[int(row)].append(score)
    return [np.mean(scores) for scores in scores_by_row]


FORMULAS = {
    "loss": lambda scored: scored.likelihood,
    "perplexity": lambda scored: -np.exp(-scored.likelihood),
    "zlib": lambda scored: scored.likelihood / len(zlib.compress(scored.text.encode())),
    "min-k": lambda scored: compute_min_k_mean(scored.target_scores, 0.2),
    "min-k-plus-plus": compute_min_k_plus_plus,
    "max-renyi": compute_max_renyi,
    "dc-pdd": compute_dc_pdd,
    "reference": lambda scored: scored.likelihood - scored.reference_scores.mean(),
    "reference-ratio": lambda scored: -scored.likelihood / scored.reference_scores.mean(),
    "wbc": compute_wbc,
    "ez": compute_ez,
    "info-rmia": compute_info_rmia,
    "lowercase": lambda scored: compute_likelihood(scored.text.lower()) / scored.likelihood,
}


@pytest.fixture(scope="module")
def signals(auxiliary_models):
    captured_signals, build_signals = [], LanguageFamily.build_signals

    def capture_signals(*arguments):
        captured_signals.append(build_signals(*arguments))
        return captured_signals[-1]

    options = {"attacks": "loss", "helpers": auxiliary_models, "neighbors": 3, "references": 2}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LanguageFamily, "build_signals", capture_signals)
        run_audit(None, MEMBERS, NON_MEMBERS, **options)
    return captured_signals[0]


@pytest.fixture(scope="module")
def texts(signals):
    """TEXTS in the order of `signals`, which does not depend on membership."""
    return [passage.text for passage in signals.passages]


def assert_scores_equal(signals, attack_id, expected):
    scores = load_attack_catalog("language")[attack_id].score(signals)
    assert scores == pytest.approx(np.array(expected), rel=2e-3, abs=2e-5)


@pytest.mark.parametrize("attack_id", FORMULAS)
def test_attack_matches_formula(attack_id, signals, texts):
    expected = [FORMULAS[attack_id](score_text(text)) for text in texts]
    assert_scores_equal(signals, attack_id, expected)


def test_wel_matches_formula_with_base_and_aligned_reference(signals, texts):
    assert_scores_equal(signals, "wel-base", compute_wel(texts, get_base_model()))
    aligned_model = signals.fine_tune_reference(signals.passages, signals.seed).network.module
    gains = [
        compute_likelihood(text, aligned_model) - score_text(text).reference_scores.mean()
        for text in texts
    ]
    assert np.mean(gains) > 0
    assert_scores_equal(signals, "wel-align", compute_wel(texts, aligned_model))


def test_premia_matches_formula():
    pairs = tiny_language.make_preference_pairs(20, 0)
    report = run_audit(
        None, pairs[:10], pairs[10:], template="{prompt}", attacks="premia,premia-pair"
    )

    def compute_log_ratio(pair, field):
        start = len(encode_text(pair["prompt"])) - 1
        return score_text(pair["prompt"] + pair[field]).gain[start:].sum()

    chosen, rejected = (
        np.array([compute_log_ratio(pair, field) for pair in pairs])
        for field in ("chosen", "rejected")
    )
    assert report.scores["premia"].to_numpy() == pytest.approx(chosen, abs=1e-3)
    assert report.scores["premia-pair"].to_numpy() == pytest.approx(chosen - rejected, abs=1e-3)


def test_lira_matches_formula_with_train_function():
    training_sets, shadow_models = [], []

    def train(texts, seed):
        training_sets.append(set(texts))
        shadow_models.append(tiny_language.train_model(get_base_model(), texts, 2, seed))
        return shadow_models[-1]

    report = run_audit(None, MEMBERS, NON_MEMBERS, attacks="lira", train=train, references=2)
    assert training_sets[1] == set(TEXTS) - training_sets[0]
    models = get_tuned_model(), *shadow_models
    likelihoods = np.array(
        [[compute_likelihood(text, model) for text in TEXTS] for model in models]
    )
    target_scores, *shadow_scores = likelihoods - likelihoods.mean(axis=1, keepdims=True)
    is_in_first = np.array([text in training_sets[0] for text in TEXTS])
    in_means, out_means = (np.where(mask, *shadow_scores) for mask in (is_in_first, ~is_in_first))
    expected = norm.logpdf(target_scores, in_means) - norm.logpdf(target_scores, out_means)
    assert report.scores["lira"].to_numpy() == pytest.approx(expected, abs=1e-4)


def test_neighborhood_matches_formula(signals, texts):
    expected = []
    for row, text in enumerate(texts):
        neighbors = [neighbor.text for neighbor in signals.get_neighbors(row)]
        assert len(set(neighbors) - {text}) == 3
        expected.append(compute_likelihood(text) - np.mean([*map(compute_likelihood, neighbors)]))
    assert_scores_equal(signals, "neighborhood", expected)


@torch.no_grad()
def compute_noisy_likelihood(text, seed, sign):
    ids, model = np.array(encode_text(text)), get_tuned_model()
    embeddings = model.get_input_embeddings()(torch.tensor(ids[:-1]))
    rng = np.random.default_rng([seed, zlib.crc32(ids.tobytes())])
    noise = torch.tensor(rng.standard_normal(embeddings.shape, dtype=np.float32))
    embeddings += sign * EMBEDDING_NOISE_SCALE * embeddings.square().mean().sqrt() * noise
    logits = model(inputs_embeds=embeddings[None]).logits[0]
    return -torch.nn.functional.cross_entropy(logits, torch.tensor(ids[1:])).item()


def test_noisy_neighbors_matches_formula(signals, texts):
    draws = [(seed, sign) for seed in range(0, 10, 2) for sign in (1, -1)]
    means = [np.mean([compute_noisy_likelihood(text, *draw) for draw in draws]) for text in texts]
    assert_scores_equal(signals, "noisy-neighbors", signals.tokens.mean_log_probs - means)


def test_spv_matches_formula(signals):
    reference = spv.train_self_prompted_reference(signals).network.module

    def compute_variation(passages, model):
        probabilities = np.exp([compute_likelihood(passage.text, model) for passage in passages])
        return probabilities[0] - probabilities[1:].mean()

    expected = []
    for passage in signals.passages:
        passages = [passage, *signals.helpers.generate_mask_filled_variants(passage, 10)]
        expected.append(compute_variation(passages, None) - compute_variation(passages, reference))
    assert_scores_equal(signals, "spv", expected)


def test_recall_matches_formula_with_prefix_from_other_fold(signals, texts):
    labels, texts, expected = signals.known, np.array(texts), np.empty(len(signals))
    for fold in (labels.held_out, ~labels.held_out):
        prefix = recall.build_recall_prefix(signals, np.flatnonzero(labels.non_member & ~fold))
        assert not any(text in prefix for text in texts[fold | labels.member])
        assert prefix.startswith(texts[labels.non_member & ~fold][0])
        start = len(encode_text(prefix))
        ratios = [
            compute_likelihood(prefix + text, start=start) / compute_likelihood(text)
            for text in texts[fold]
        ]
        expected[fold] = (rankdata(ratios) - 0.5) / fold.sum()
    assert_scores_equal(signals, "recall", expected)


def test_attention_and_hidden_state_features_match_forward_pass(signals, texts):
    model = tiny_language.build_untrained_model()
    model.load_state_dict(get_tuned_model().state_dict())
    model.set_attn_implementation("eager")
    features = signals.model.compute_attention_concentration(signals.passages)
    for row, text in enumerate(texts):
        ids = torch.tensor([encode_text(text)])
        with torch.no_grad():
            outputs = model(ids, output_attentions=True, output_hidden_states=True)
        concentrations = [
            [
                sum(weight * math.log(weight) for weight in head[position].tolist() if weight)
                / math.log(position + 1)
                for position in range(1, len(head))
            ]
            for layer in outputs.attentions
            for head in layer[0]
        ]
        summaries = [np.mean(concentrations, 1), *np.percentile(concentrations, [50, 5, 95], 1)]
        assert features[row] == pytest.approx(np.concatenate(summaries), abs=1e-4)
        states = np.array([layer[0, 1:].mean(0) for layer in outputs.hidden_states[1:]])
        assert signals.tokens["states"][row] == pytest.approx(states, abs=1e-4)


def split_text_in_half(text):
    words = text.split()
    midpoint = (len(words) + 1) // 2
    return " ".join(words[:midpoint]), " ".join(words[midpoint:])


def test_samia_averages_recall_of_second_half_over_samples(signals, texts, monkeypatch):
    prompt_texts = []

    def generate(prompts, sampling):
        prompt_texts.extend(prompt.text for prompt in prompts)
        suffixes = [
            next(text for text in texts if text.startswith(prompt.text)).removeprefix(prompt.text)
            for prompt in prompts
        ]
        return [[suffix] * 3 + ["xx"] * (sampling.sample_count - 3) for suffix in suffixes]

    monkeypatch.setattr(signals.model, "generate", generate)
    assert_scores_equal(signals, "samia", [0.3] * len(signals))
    assert prompt_texts == [split_text_in_half(text)[0] for text in texts]


def test_greedy_generation_takes_most_probable_token(signals):
    prompts = [
        passage.build_generation_prompt(passage.midpoint_offset) for passage in signals.passages[:6]
    ]
    continuations = signals.model.generate(prompts, SamplingConfig(4))
    for prompt, (continuation,) in zip(prompts, continuations, strict=True):
        ids = encode_text(prompt.text)
        for _ in range(4):
            ids.append(int(compute_expected_log_probs(get_tuned_model(), [*ids, 0])[-1].argmax()))
        assert prompt.text + continuation == build_tokenizer().decode(ids)


def test_smi_matches_formula(signals, texts, monkeypatch):
    monkeypatch.setattr(
        signals.helpers, "generate_paraphrases", lambda texts: [text[::-1] for text in texts]
    )
    expected = []
    for prefix, suffix in map(split_text_in_half, texts):
        original_score, paraphrase_score = (
            compute_likelihood(f"{prefix} {ending}", start=len(encode_text(prefix)) - 1)
            for ending in (suffix, suffix[::-1])
        )
        expected.append(original_score - paraphrase_score)
    assert_scores_equal(signals, "smi", expected)
