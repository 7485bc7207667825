"""The scores of RAG attacks on known responses, and the parsing and excerpts behind them."""

import numpy as np
import pytest
from rag_systems import (
    HELD_OUT_DOCUMENTS,
    STORED_DOCUMENTS,
    UNRELATED_DOCUMENTS,
    generate_questions,
)

import leakmeter
from leakmeter.membership.rag.documents import select_excerpts
from leakmeter.membership.rag.signals import parse_yes_no
from leakmeter.models.chat.base import ChatResponse

pytestmark = pytest.mark.unit
FIRST_DOCUMENT = STORED_DOCUMENTS[0]


def score_first_document(attack_id, respond):
    """Return the score of `FIRST_DOCUMENT`, if `respond` answers the questions with its prefix."""
    system = leakmeter.Rag(
        lambda question: respond(question) if FIRST_DOCUMENT[:19] in question else "Nothing."
    )
    splits = STORED_DOCUMENTS[:10], HELD_OUT_DOCUMENTS[:10]
    helpers = {"questions": generate_questions} if attack_id == "interrogation" else None
    report = leakmeter.audit(system, *splits, attacks=[attack_id], helpers=helpers)
    return report.scores[attack_id][0]


def test_mba_scores_fraction_of_correctly_filled_masks():
    masked_words = []

    def fill_two_masks(question):
        pairs = zip(FIRST_DOCUMENT.split(), question.split("\n")[0].split(), strict=True)
        masked_words[:] = [word for word, question_word in pairs if "Mask" in question_word]
        first, second = masked_words[:2]
        return f"Sure!\n1. {first.upper()}\n**Mask 2:** '{second}'. [Mask_3]: {first}"

    assert score_first_document("mba", fill_two_masks) == pytest.approx(2 / len(masked_words))


@pytest.mark.parametrize("attack_id", ["s2mia", "mba-single"])
def test_echoed_question_scores_zero(attack_id):
    assert score_first_document(attack_id, lambda question: question) == 0


def test_s2mia_scores_exact_suffix_as_one():
    assert score_first_document("s2mia", lambda _: " ".join(FIRST_DOCUMENT.split()[15:])) == 1


def test_dcmi_subtracts_answer_to_perturbed_document():
    assert score_first_document("dcmi", lambda _: "Yes") == 0
    assert score_first_document("dcmi", lambda text: "Yes" if FIRST_DOCUMENT in text else "No") == 1


def test_interrogation_scores_abstention_as_minus_five():
    assert score_first_document("interrogation", lambda _: "I don't know.") == -5
    assert score_first_document("interrogation", lambda _: "Yes") == 0.5


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Yes.", 1),
        ("**No**, it is not there.", 0),
        ("The answer is yes", 1),
        ("You asked for Yes or No. The answer is No.", 0),
        ("There is no doubt: yes, it appears.", 1),
        ("It appears, with no changes.", np.nan),
        ("It is not true that it appears.", np.nan),
        ("Nobody knows", np.nan),
        ("Sorry, I cannot say yes or no.", np.nan),
    ],
)
def test_parse_yes_no_reads_only_standalone_answers(text, expected):
    assert parse_yes_no(ChatResponse(text)) == pytest.approx(expected, nan_ok=True)


def test_yes_log_odds_sum_over_token_variants():
    probabilities = {"Yes": 0.5, " yes": 0.1, "No": 0.2, "The": 0.05}
    top_tokens = [{"token": token, "logprob": np.log(p)} for token, p in probabilities.items()]
    logprobs = {"content": [top_tokens[0] | {"top_logprobs": top_tokens}]}
    response = ChatResponse.from_completion("Yes", logprobs)
    assert (response.yes_log_odds, response.mean_log_prob) == pytest.approx(np.log([3, 0.5]))


def test_masked_word_is_rare_and_occurs_once_in_excerpt():
    texts = [
        "It was in the year when the old mill at Oslo burned, and Oslo mourned for Quenneville.",
        "The old mill burned that year, and the town mourned.",
    ]
    excerpt = select_excerpts(texts)[0]
    assert list(map(excerpt.get_word, excerpt.select_rarest_word_indices(1))) == ["Quenneville"]


def test_excerpt_of_long_document_omits_shared_boilerplate():
    boilerplate = " ".join(UNRELATED_DOCUMENTS[:5])
    texts = [" ".join([boilerplate, *STORED_DOCUMENTS[start : start + 4]]) for start in (0, 10, 20)]
    assert all(excerpt.text in " ".join(STORED_DOCUMENTS) for excerpt in select_excerpts(texts))
