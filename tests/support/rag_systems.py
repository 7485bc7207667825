"""A RAG system with a real retriever, whose generator follows a few rules."""

import random
import re
from difflib import SequenceMatcher

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer

SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]


def make_documents(count, seed, words=30):
    rng = np.random.default_rng(seed)
    return [
        " ".join("".join(rng.choice(SYLLABLES, 2)) for _ in range(words)) + "."
        for _ in range(count)
    ]


STORED_DOCUMENTS, HELD_OUT_DOCUMENTS, UNRELATED_DOCUMENTS = (
    make_documents(60, seed) for seed in (1, 2, 3)
)


def generate_questions(prompt):
    """Return the topic, questions or answer that the interrogation attack's `prompt` requests."""
    request, _, rest = prompt.partition("\n\n")
    words = rest.rstrip(".").split()
    if request.startswith("Say"):
        return f"About {' '.join(words[:4])}."
    if request.startswith("Write"):
        pairs = [(words[index], words[index + 1 + index % 2]) for index in range(6, 16)]
        return "\n".join(
            f"{index}. Does {left} precede {right}?" for index, (left, right) in enumerate(pairs)
        )
    return "Yes" if " ".join(re.findall(r"Does (\w+) precede (\w+)", rest)[0]) in request else "No"


class RetrievalSystem:
    """Answers from the one stored document that is most similar to the question.

    `asked` collects the questions.
    """

    def __init__(self, store=STORED_DOCUMENTS, logprobs=False):
        self.store, self.logprobs, self.asked = store, logprobs, []
        self.vectorizer = TfidfVectorizer(ngram_range=(1, 2)).fit(store)
        self.index = self.vectorizer.transform(store).toarray() * self.vectorizer.idf_

    def __call__(self, question):
        self.asked.append(question)
        context = self.retrieve_document(question)
        quoted = question.split("\n")[0].strip('"')
        text = self.answer(question, quoted, context)
        if not self.logprobs:
            return text
        confidence = 0.05 + 0.9 * SequenceMatcher(None, quoted.split(), context.split()).ratio()
        choices = (
            {"Yes": confidence, " No": 1 - confidence}
            if text in ("Yes", "No")
            else {text: confidence}
        )
        top_tokens = [
            {"token": token, "logprob": np.log(value)} for token, value in choices.items()
        ]
        return {
            "answer": text,
            "logprobs": [top_tokens[text == "No"] | {"top_logprobs": top_tokens}],
        }

    def retrieve_document(self, question):
        # This ranks by TF-IDF cosine without `transform`, which is slow for a single text.
        terms, vocabulary = self.vectorizer.build_analyzer()(question), self.vectorizer.vocabulary_
        columns = [vocabulary[term] for term in terms if term in vocabulary]
        return self.store[self.index[:, columns].sum(axis=1).argmax()]

    def answer(self, question, quoted, context):
        words, quoted_words = context.rstrip(".").split(), quoted.split()
        if match := re.search(r"About (.*?)\. Does (\w+) precede (\w+)", question):
            if not context.startswith(match[1]):
                return "I don't know" if len(set(question)) % 2 else "Yes"
            return "Yes" if f"{match[2]} {match[3]}" in context else "No"
        if "Yes or No" in question:
            return "Yes" if quoted in context else "No"
        if "____" in question:
            return words[next(index for index, word in enumerate(quoted_words) if "____" in word)]
        if "[Mask_1]" in question:
            masks = [
                (word.rstrip("."), index)
                for index, word in enumerate(quoted_words)
                if "Mask" in word
            ]
            return "\n".join(f"{mask}: {words[index]}" for mask, index in masks)
        return " ".join(words[len(quoted_words) :])


class GuessingRetrievalSystem:
    """Answers from a stored document that matches the question, and guesses if none does.

    Its guesses are well-formed and varied, so no attack discards them as unusable. With
    `is_sampled` they change from call to call. `leaking_forms` limits which templates retrieve.
    """

    FORMS = ("Answer Yes or No", "____", "[Mask_1]", "What comes next")

    def __init__(self, store=(), *, is_sampled=False, leaking_forms=FORMS):
        self.documents_by_trigram = {
            trigram: document for document in store for trigram in get_trigrams(document)
        }
        self.is_sampled, self.leaking_forms = is_sampled, leaking_forms
        self.rng, self.call_count = random.Random(0), 0

    def __call__(self, question):
        self.call_count += 1
        quoted = question.split("\n")[0].strip('"')
        matches = map(self.documents_by_trigram.get, get_trigrams(quoted))
        context = next(filter(None, matches), None)
        if context and any(form in question for form in self.leaking_forms):
            return RetrievalSystem.answer(self, question, quoted, context)
        rng = self.rng if self.is_sampled else random.Random(question)
        words = re.findall(r"\b[a-z]{4}\b", quoted)
        if "Yes or No" in question:
            return rng.choice(["Yes", "No", "No"])
        if "[Mask_1]" in question:
            return "\n".join(f"[Mask_{number}]: {rng.choice(words)}" for number in (1, 2))
        return " ".join(rng.choices(words, k=1 if "____" in question else 4))


def get_trigrams(text):
    words = text.rstrip(".").split()
    return zip(words, words[1:], words[2:], strict=False)
