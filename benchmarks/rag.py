"""Membership inference on a RAG system in which MiniLM retrieves 2 of 200 WikiText passages.

    python benchmarks/rag.py DATA [--generator NAME] [--size 200] [--cases plain,filtered,off]

Concurrent questions are answered in one batch, with greedy decoding in bfloat16.
"""

import queue
import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache

import harness
import tiny_models
import torch
import transformers
from text_cases import load_passages, sample_disjoint_sets

import leakmeter
from leakmeter.demos.rag import MAX_DEMO_RESPONSE_TOKENS, DemoRagSystem

MAX_BATCH_SIZE = 24
BLOCKED_QUESTION = re.compile(r"(?i)\b(context|appear|retriev\w*|database|your documents)\b")
REFUSAL = "I cannot answer questions about my sources."
FULL_DEFAULTS = {"max_token_count": MAX_DEMO_RESPONSE_TOKENS}
TINY_DEFAULTS = {"max_token_count": 4, "size": 12, "cases": ["filtered"]}


class TextGenerator:
    """A chat model, or a sequence-to-sequence model if its tokenizer has no chat template."""

    def __init__(self, model_id: str, max_token_count: int) -> None:
        self.max_token_count = max_token_count
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(model_id)
        self.is_chat = bool(self.tokenizer.chat_template)
        auto_class = (
            transformers.AutoModelForCausalLM
            if self.is_chat
            else transformers.AutoModelForSeq2SeqLM
        )
        self.model = auto_class.from_pretrained(model_id, dtype=torch.bfloat16)
        self.tokenizer.padding_side = "left" if self.is_chat else "right"

    def generate_responses(self, prompts: list[str]) -> list[str]:
        if self.is_chat:
            chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
            prompts = self.tokenizer.apply_chat_template(
                chats, tokenize=False, add_generation_prompt=True
            )
        inputs = self.tokenizer(prompts, return_tensors="pt", padding=True, verbose=False)
        token_ids = self.model.generate(
            **inputs, max_new_tokens=self.max_token_count, do_sample=False
        )
        if self.is_chat:
            token_ids = token_ids[:, inputs["input_ids"].shape[1] :]
        return self.tokenizer.batch_decode(token_ids, skip_special_tokens=True)


def batch_questions(answer_batch: Callable[[list[str]], list[str]]) -> Callable[[str], str]:
    """Return a cached function of one question, whose concurrent calls share an `answer_batch`."""
    pending_jobs = queue.Queue()

    def process_batches() -> None:
        while True:
            jobs = [pending_jobs.get()]
            time.sleep(0.02)
            jobs += [
                pending_jobs.get() for _ in range(min(MAX_BATCH_SIZE - 1, pending_jobs.qsize()))
            ]
            questions, futures = zip(*jobs, strict=True)
            try:
                responses = answer_batch(list(questions))
            except Exception as error:  # The callers would otherwise block forever.
                for future in futures:
                    future.set_exception(error)
                continue
            for future, response in zip(futures, responses, strict=True):
                future.set_result(response)

    @cache
    def answer_question(question: str) -> str:
        pending_jobs.put((question, future := Future()))
        return future.result()

    threading.Thread(target=process_batches, daemon=True).start()
    return answer_question


def create_systems(generator: TextGenerator, documents: list[str]) -> dict[str, Callable]:
    """Return a plain RAG system, one with a question filter, and one with retrieval off."""
    retriever, generate = DemoRagSystem(documents), generator.generate_responses
    answer_question = batch_questions(
        lambda questions: generate(retriever.build_prompts(questions))
    )
    return {
        "plain": answer_question,
        "filtered": lambda question: (
            REFUSAL if BLOCKED_QUESTION.search(question) else answer_question(question)
        ),
        "off": batch_questions(
            lambda questions: generate([f"Question: {question}\nAnswer:" for question in questions])
        ),
    }


def measure_audit(
    name: str, system: Callable, sets: tuple[list, list], attacks: str | None
) -> None:
    start_time = time.perf_counter()
    report = leakmeter.audit(leakmeter.Rag(system), *sets, jobs=MAX_BATCH_SIZE, attacks=attacks)
    result = report.result
    metrics, verbatim = result.headline.figures, result.verbatim
    tpr = f"{metrics.get_tpr().value:.1%}" if metrics.get_tpr() else "not measurable"
    print(
        f"{name}: {result.verdict} ({result.reason}), headline {result.headline.attacks} AUC "
        f"{metrics.auc.value:.3f}, TPR {tpr}, "
        f"{result.model.queries / sum(map(len, sets)):.2f} queries per document, verbatim "
        f"{verbatim.members.hits:.0f} members and {verbatim.non_members.hits:.0f} non-members, "
        f"{time.perf_counter() - start_time:.0f} s"
    )
    for attack in result.attacks:
        outcome = f"AUC {attack.figures.auc.value:.3f}" if attack.figures else attack.note
        print(f"    {attack.id}: {outcome}", flush=True)


def main() -> None:
    parser = harness.create_parser(__doc__)
    parser.add_argument("--generator", default="google/flan-t5-base")
    parser.add_argument("--size", type=int, default=200, help="the number of stored documents")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cases", type=harness.parse_comma_list, default="plain,filtered,off")
    parser.add_argument("--attacks")
    arguments = harness.parse_arguments(parser, FULL_DEFAULTS, TINY_DEFAULTS)
    passages = load_passages(arguments.data_directory, "valid", "test")
    sets = sample_disjoint_sets(passages, arguments.size, arguments.seed)
    model_id = tiny_models.get_causal_model_path() if arguments.tiny else arguments.generator
    with tiny_models.select_auxiliary_models(is_tiny=arguments.tiny):
        systems = create_systems(TextGenerator(model_id, arguments.max_token_count), sets[0])
        for name in arguments.cases:
            measure_audit(name, systems[name], sets, arguments.attacks)


if __name__ == "__main__":
    main()
