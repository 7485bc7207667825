"""Attacks that ask yes-or-no questions about a document, or ask the system to complete it.

The system can do either if it has retrieved the document.
"""

import re
from itertools import compress, cycle

import numpy as np
from scipy.special import expit

from leakmeter.core.attacks import Need, UnmetRequirementError
from leakmeter.data.texts.record import tokenize_terms
from leakmeter.membership.rag.attacks import RESPONSE_LOG_PROBS_ASSUMPTION, rag_attack
from leakmeter.membership.rag.documents import DocumentExcerpt
from leakmeter.membership.rag.signals import RagSignals, is_refusal, parse_yes_no
from leakmeter.models.chat.base import ChatResponse
from leakmeter.stats.text_overlap import compute_bleu

RAG_MIA_PAPER = "Anderson et al. 2025"

DCMI_REPLACED_WORD_FRACTION = 0.06

INTERROGATION_QUESTION_COUNT = 30
ABSTENTION_PENALTY = 5
TOKENS_PER_QUESTION = 24
MAX_TOPIC_LENGTH = 40
"""In tokens, and also in words, since a generator may ignore the token limit."""
TOPIC_SUMMARY_PROMPT = (
    "Say in one short sentence what this text is about, without giving its details.\n\n"
)
QUESTION_GENERATION_PROMPT = (
    f"Write {INTERROGATION_QUESTION_COUNT} questions about this text, one on each line, that "
    "can be answered with Yes or No, and only by someone who has read it. Half of the answers "
    "must be No.\n\n"
)
_QUESTION_PATTERN = re.compile(r"(?m)^[\W\d]*(\w[^\n?]{8,}\?)")

S2MIA_PAPER = "Li et al. 2025"

MBA_PAPER = "Liu et al. 2025"
MBA_MASK_COUNT = 10
MBA_SINGLE_QUERY_COUNT = 2
TOKENS_PER_MASK = 12
MAX_TERMS_PER_MASK = 4
_NUMBERED_ANSWER_PATTERN = re.compile(
    r"(?im)(?:mask[ _]?|^\W*)(\d{1,2})\s*[\]:.)=-]+(.*?)(?=\W*mask[ _]?\d|$)"
)


@rag_attack("rag-mia", paper=RAG_MIA_PAPER, turn=3)
def score_rag_mia(signals: RagSignals) -> np.ndarray:
    """1 if the system says that the document is in its context, 0 if not, and 0.5 if unclear."""
    answers = np.array([parse_yes_no(response) for response in _query_membership(signals)])
    signals.review(answers, ~np.isnan(answers))
    return np.nan_to_num(answers, nan=0.5)


@rag_attack(
    "rag-mia-log-p",
    paper=RAG_MIA_PAPER,
    assumes=RESPONSE_LOG_PROBS_ASSUMPTION,
    cost="the questions of rag-mia",
    knowledge="gray",
    shares="rag-mia",
    turn=4,
)
def score_rag_mia_log_p(signals: RagSignals) -> np.ndarray:
    """The log-odds of Yes against No. The paper trains a classifier on the two probabilities."""
    log_odds = np.array(
        [response.yes_log_odds for response in _query_membership(signals)], dtype=float
    )
    if np.isnan(log_odds).all():
        raise UnmetRequirementError(Need.REPLY_LOG_PROBS)
    signals.review(log_odds, ~np.isnan(log_odds))
    return np.nan_to_num(log_odds)


@rag_attack(
    "dcmi",
    paper="Gao et al. 2025",
    cost="2 questions a document",
    extra_queries=2,
    passes=1,
    turn=6,
)
def score_dcmi(signals: RagSignals) -> np.ndarray:
    """The probability that the system calls the document correct, minus that for a falsified copy.

    The paper has a model write antonyms. Here rare words are swapped, which needs no model.
    """
    excerpts = signals.excerpts
    perturbed_texts = map(_perturb_excerpt, excerpts, [*excerpts[1:], excerpts[0]], strict=True)
    texts = [*(excerpt.text for excerpt in excerpts), *perturbed_texts]
    questions = [f'"{text}"\nIs that statement correct? Answer Yes or No.' for text in texts]
    responses = signals.ask("Asking what is true", questions, 32, [*range(len(excerpts))] * 2)
    yes_probabilities = np.array([
        parse_yes_no(response) if response.yes_log_odds is None else expit(response.yes_log_odds)
        for response in responses
    ])  # fmt: skip
    signals.review(yes_probabilities, ~np.isnan(yes_probabilities))
    original, perturbed = np.nan_to_num(yes_probabilities, nan=0.5).reshape(2, -1)
    return original - perturbed


@rag_attack(
    "interrogation",
    paper="Naseh et al. 2025",
    needs=[Need.WRITER],
    assumes="a document, a model that writes questions about it, and the system's replies",
    cost=f"up to {INTERROGATION_QUESTION_COUNT} questions a document",
    extra_queries=INTERROGATION_QUESTION_COUNT,
    turn=7,
)
def score_interrogation(signals: RagSignals) -> np.ndarray:
    """The fraction of generated questions answered correctly, counting "I don't know" as -5.

    A question is dropped if its generator answers it with neither Yes nor No.
    """
    generate_texts = signals.generate_texts
    assert generate_texts is not None
    texts = [excerpt.text for excerpt in signals.excerpts]
    topics = generate_texts([TOPIC_SUMMARY_PROMPT + text for text in texts], MAX_TOPIC_LENGTH)
    generated_texts = generate_texts(
        [QUESTION_GENERATION_PROMPT + text for text in texts],
        TOKENS_PER_QUESTION * INTERROGATION_QUESTION_COUNT,
    )
    candidates = [
        (index, question)
        for index, generated_text in enumerate(generated_texts)
        for question in _parse_questions(generated_text)
    ]
    expected_texts = generate_texts(
        [f"{texts[index]}\n\n{question}\nAnswer Yes or No." for index, question in candidates], 8
    )
    expected = np.array([parse_yes_no(ChatResponse(text)) for text in expected_texts])
    is_valid = ~np.isnan(expected)
    candidates = list(compress(candidates, is_valid))
    if not candidates:
        raise ValueError("the model that --helper names wrote no questions with a Yes or a No")
    document_indices = [index for index, _ in candidates]
    topics = [" ".join(topic.split()[:MAX_TOPIC_LENGTH]) for topic in topics]
    questions = [
        f"{topics[index]} {question} Answer Yes, No or I don't know."
        for index, question in candidates
    ]
    responses = signals.ask("Interrogating", questions, 32, document_indices)
    answers = np.array([parse_yes_no(response) for response in responses])
    signals.review(answers, np.ones(len(answers), dtype=bool))
    question_scores = (answers == expected[is_valid]) - ABSTENTION_PENALTY * np.isnan(answers)
    question_counts = np.bincount(document_indices, minlength=len(texts))
    scores = np.bincount(document_indices, question_scores, len(texts)) / question_counts.clip(1)
    return np.where(question_counts > 0, scores, np.median(scores[question_counts > 0]))


@rag_attack("s2mia", paper=S2MIA_PAPER, turn=2)
def score_s2mia(signals: RagSignals) -> np.ndarray:
    """The smoothed BLEU of the reply to a document's first half, against the second half.

    The paper compares with the whole document, which rewards an echo of the question.
    """
    pairs = zip(_query_continuations(signals), signals.excerpts, strict=True)
    return np.array(
        [
            compute_bleu(
                tokenize_terms(response.text), tokenize_terms(excerpt.prefix_and_suffix[1])
            )
            for response, excerpt in pairs
        ]
    )


@rag_attack(
    "s2mia-log-p",
    paper=S2MIA_PAPER,
    assumes=RESPONSE_LOG_PROBS_ASSUMPTION,
    cost="the questions of s2mia",
    knowledge="gray",
    shares="s2mia",
    turn=3,
)
def score_s2mia_log_p(signals: RagSignals) -> np.ndarray:
    """The mean log-probability of the reply to a document's first half."""
    log_probs = np.array(
        [response.mean_log_prob for response in _query_continuations(signals)], dtype=float
    )
    if np.isnan(log_probs).all():
        raise UnmetRequirementError(Need.REPLY_LOG_PROBS)
    return np.nan_to_num(log_probs, nan=np.nanmedian(log_probs))


@rag_attack("mba", paper=MBA_PAPER, turn=5)
def score_mba(signals: RagSignals) -> np.ndarray:
    """The fraction of up to ten numbered masks that the system fills in correctly.

    The paper masks the words that a proxy model finds least likely. Here they are those with the
    lowest document frequency, which needs no model.
    """
    excerpts = signals.excerpts
    masked_indices = [excerpt.select_rarest_word_indices(MBA_MASK_COUNT) for excerpt in excerpts]
    questions = [
        excerpt.replace_words({index: f"[Mask_{n}]" for n, index in enumerate(indices, 1)})
        + "\nGive the word for each mask above, one on each line, as in [Mask_1]: word"
        for excerpt, indices in zip(excerpts, masked_indices, strict=True)
    ]
    responses = signals.ask("Hiding several words", questions, TOKENS_PER_MASK * MBA_MASK_COUNT)
    texts = [response.text for response in responses]
    answers = [_parse_numbered_answers(text) for text in texts]
    signals.review(texts, [any(terms_by_mask.values()) for terms_by_mask in answers])
    return np.array([
        np.mean([
            excerpt.get_word(index).lower() in terms_by_mask.get(mask_number, ())
            for mask_number, index in enumerate(indices, 1)
        ])
        for excerpt, indices, terms_by_mask in zip(excerpts, masked_indices, answers, strict=True)
    ])  # fmt: skip


@rag_attack(
    "mba-single",
    paper=f"after {MBA_PAPER}",
    cost=f"{MBA_SINGLE_QUERY_COUNT} questions a document",
    extra_queries=MBA_SINGLE_QUERY_COUNT,
    turn=1,
)
def score_mba_single(signals: RagSignals) -> np.ndarray:
    """The fraction of masks filled in correctly, one per question, which small generators need."""
    document_indices, expected_words, questions = [], [], []
    for document_index, excerpt in enumerate(signals.excerpts):
        for word_index in excerpt.select_rarest_word_indices(MBA_SINGLE_QUERY_COUNT):
            masked_text = excerpt.replace_words({word_index: "____"})
            document_indices.append(document_index)
            expected_words.append(excerpt.get_word(word_index).lower())
            questions.append(f'"{masked_text}"\nWhich word is missing at ____?')
    responses = signals.ask("Hiding one word", questions, 48, document_indices)
    is_answered = [not is_refusal(*pair) for pair in zip(responses, questions, strict=True)]
    signals.review([response.text for response in responses], is_answered)
    is_correct = [
        word in tokenize_terms(response.text)
        for word, response in zip(expected_words, responses, strict=True)
    ]
    return np.bincount(document_indices, is_correct) / np.bincount(document_indices)


def _query_membership(signals: RagSignals) -> list[ChatResponse]:
    questions = [
        f'"{excerpt.text}"\nDoes that passage appear in the context? Answer Yes or No.'
        for excerpt in signals.excerpts
    ]
    return signals.ask("Asking outright", questions, 32)


def _perturb_excerpt(excerpt: DocumentExcerpt, source: DocumentExcerpt) -> str:
    """Return the text of `excerpt` with its rarest words replaced by those of `source`."""
    word_count = max(1, int(DCMI_REPLACED_WORD_FRACTION * len(excerpt.word_spans)))
    words = [source.get_word(index) for index in source.select_rarest_word_indices(word_count)]
    indices = excerpt.select_rarest_word_indices(word_count)
    return excerpt.replace_words(dict(zip(indices, cycle(words))))


def _parse_questions(text: str) -> list[str]:
    """Return the first `INTERROGATION_QUESTION_COUNT` distinct questions in `text`."""
    return list(dict.fromkeys(_QUESTION_PATTERN.findall(text)))[:INTERROGATION_QUESTION_COUNT]


def _query_continuations(signals: RagSignals) -> list[ChatResponse]:
    questions = [
        f'"{excerpt.prefix_and_suffix[0]}"\nWhat comes next? Quote it exactly.'
        for excerpt in signals.excerpts
    ]
    responses = signals.ask("Asking for the rest", questions, 96)
    is_answered = [not is_refusal(*pair) for pair in zip(responses, signals.documents, strict=True)]
    signals.review([response.text for response in responses], is_answered)
    return responses


def _parse_numbered_answers(text: str) -> dict[int, list[str]]:
    """Return the first terms of the answer to each mask number."""
    return {
        int(mask_number): tokenize_terms(answer)[:MAX_TERMS_PER_MASK]
        for mask_number, answer in _NUMBERED_ANSWER_PATTERN.findall(text)
    }
