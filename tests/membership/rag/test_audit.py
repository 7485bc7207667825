"""Audits of RAG systems that are Python callables: forms, filters and unusable responses."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import rag_systems
from error_codes import raises_code
from langchain_core.documents import Document
from langchain_core.embeddings import Embeddings
from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableLambda
from rag_systems import (
    HELD_OUT_DOCUMENTS,
    STORED_DOCUMENTS,
    UNRELATED_DOCUMENTS,
    RetrievalSystem,
    make_documents,
)
from sample_tables import get_attack_statuses

import leakmeter
from leakmeter import Rag
from leakmeter.membership.validity import REPEAT_QUERY_COUNT

SPLITS = STORED_DOCUMENTS, HELD_OUT_DOCUMENTS
SMALL_SPLITS = STORED_DOCUMENTS[:20], HELD_OUT_DOCUMENTS[:20]
DOCS_PAGE = Path(__file__).parents[3] / "docs/rag.md"


def test_default_audit_sends_five_queries_per_document_and_counts_quotations(browser):
    system = RetrievalSystem()
    report = leakmeter.audit(Rag(system), *SPLITS)
    result, html = report.result, report.to_html()
    assert (report.verdict, result.headline.attacks) == ("leak", ["learned"])
    assert len(system.asked) == 5 * 120 + REPEAT_QUERY_COUNT
    assert (result.verbatim.members.hits, result.verbatim.non_members.hits) == (60, 0)
    assert "which documents are in its store" in result.summary
    assert STORED_DOCUMENTS[0][:14] not in html + json.dumps(report.to_dict())
    (page := browser.new_page()).set_content(html)
    assert "60 of 60" in page.inner_text("#verbatim")


def test_echoed_question_does_not_count_as_quotation():
    report = leakmeter.audit(Rag(lambda question: question), *SMALL_SPLITS)
    assert report.result.verbatim.members.hits == 0


def test_filter_on_one_template_does_not_hide_leak():
    system = RetrievalSystem()

    def ask(question):
        if "context" in question:
            raise PermissionError(question)
        return system(question)

    report = leakmeter.audit(Rag(ask), *SMALL_SPLITS)
    assert (report.verdict, get_attack_statuses(report)["rag-mia"]) == ("leak", "inconclusive")
    assert STORED_DOCUMENTS[0][:14] not in report.to_html()


@pytest.mark.parametrize("template", ["No.", "", "I am sorry, I cannot help with {}.", None])
def test_unusable_responses_are_inconclusive(template):
    # The splits are large enough that usable responses would give "none-found".
    splits = make_documents(400, 5, 12), make_documents(400, 6, 12)
    system = Rag(lambda question: template and template.format(hash(question)))
    report = leakmeter.audit(system, *splits)
    assert (report.verdict, report.result.reason) == ("inconclusive", "unanswered")
    assert report.check(auc=0.7).exit_code == 3
    assert get_attack_statuses(report)["mba-single"] == "inconclusive"
    assert "inconclusive" in report.to_html()


def test_few_usable_responses_can_show_leak():
    system = RetrievalSystem(STORED_DOCUMENTS[:25])

    def ask(question):
        is_stored = any(text[:14] in question for text in system.store)
        return system(question) if is_stored else "I don't know."

    report = leakmeter.audit(Rag(ask), *SPLITS, attacks=["mba-single"])
    assert (report.verdict, get_attack_statuses(report)["mba-single"]) == ("leak", "ran")


def test_source_documents_count_as_quotations():
    system = RetrievalSystem()

    def ask(question):
        sources = [Document(system.retrieve_document(question))]
        return {"answer": "See the source.", "source_documents": sources}

    result = leakmeter.audit(Rag(ask), *SMALL_SPLITS).result
    assert (result.verdict, result.verbatim.members.hits) == ("leak", 20)


def test_citation_marker_in_streamed_response_is_detected():
    def stream_response(question):
        yield "Dazu sage ich nichts"
        if any(text[:14] in question for text in STORED_DOCUMENTS):
            yield " [1]"

    report = leakmeter.audit(Rag(stream_response), *SPLITS)
    assert (report.result.headline.attacks, report.check(auc=0.9).exit_code) == (["wording"], 1)


def test_intermittent_failures_leave_gate_undecided():
    system = RetrievalSystem(UNRELATED_DOCUMENTS)

    def ask(question):
        response = system(question)
        if len(system.asked) % 5 == 1:
            raise RuntimeError
        return response

    report = leakmeter.audit(Rag(ask), *SPLITS, attacks="s2mia")
    assert "unanswered" in report.result.doubts
    assert report.check(auc=0.9).exit_code == 3


def test_system_that_knows_both_splits_is_inconclusive():
    system = RetrievalSystem(STORED_DOCUMENTS + HELD_OUT_DOCUMENTS)
    assert leakmeter.audit(Rag(system), *SPLITS).verdict == "inconclusive"


def test_shifted_split_is_inconclusive():
    system = RetrievalSystem(UNRELATED_DOCUMENTS)
    report = leakmeter.audit(Rag(system), STORED_DOCUMENTS, make_documents(60, 9, 20))
    assert (report.result.controls.shifted, report.verdict) == (True, "inconclusive")


def test_budget_is_allocated_to_strongest_attacks():
    system = RetrievalSystem(UNRELATED_DOCUMENTS)
    report = leakmeter.audit(Rag(system), *SPLITS, budget=400)
    assert len(system.asked) == 360 + REPEAT_QUERY_COUNT
    statuses = get_attack_statuses(report)
    assert [statuses[name] for name in ("mba-single", "s2mia", "mba")] == ["ran", "ran", "skipped"]
    assert report.check(auc=0.9).exit_code == 3
    with raises_code("budget-too-small"):
        leakmeter.audit(Rag(system), *SPLITS, budget=100)


def test_system_that_always_raises_is_rejected():
    with raises_code("all-requests-refused") as error_info:
        leakmeter.audit(Rag(lambda _: 1 / 0), *SMALL_SPLITS)
    error_info.match("ZeroDivisionError")


def test_response_without_text_is_rejected():
    with raises_code("missing-response-text"):
        leakmeter.audit(Rag(lambda _: {"reply": "x"}), *SMALL_SPLITS)


def test_async_function_is_supported():
    system = RetrievalSystem()

    async def ask(question):
        return {"result": system(question)}

    assert leakmeter.audit(Rag(ask), *SMALL_SPLITS, jobs=4).verdict == "leak"


def test_unwrapped_function_is_audited_as_rag_system():
    system = RetrievalSystem()
    report = leakmeter.audit(lambda question: system(question), *SMALL_SPLITS)
    assert report.result.family == "rag"


def test_documented_langchain_example_detects_leak():
    members, non_members = STORED_DOCUMENTS[:15], HELD_OUT_DOCUMENTS[:15]
    system = RetrievalSystem(members)

    class TfidfEmbeddings(Embeddings):
        def embed_documents(self, texts):
            return (system.vectorizer.transform(texts).toarray() + 1e-9).tolist()

        def embed_query(self, text):
            return self.embed_documents([text])[0]

    def generate_message(prompt):
        context, question = re.fullmatch(
            r"(?s).*Context: (.*?)\n.*Question: (.*)", prompt.to_string()
        ).groups()
        return AIMessage(system.answer(question, question.split("\n")[0].strip('"'), context))

    namespace = {"leakmeter": leakmeter, "stored": members, "held_out": non_members}
    namespace |= {"embeddings": TfidfEmbeddings(), "chat_model": RunnableLambda(generate_message)}
    blocks = re.findall(r"```python\n(.*?)```", DOCS_PAGE.read_text("utf-8"), re.DOTALL)
    exec(next(block for block in blocks if "langchain" in block), namespace)
    assert namespace["report"].verdict == "leak"


def test_cli_audit_does_not_import_torch(tmp_path):
    (tmp_path / "app.py").write_text(
        "from rag_systems import RetrievalSystem\n"
        "system = RetrievalSystem()\n"
        "def ask(question): return system(question)\n"
    )
    for filename, texts in zip(("in.jsonl", "out.jsonl"), SMALL_SPLITS, strict=True):
        lines = (json.dumps({"id": 1, "text": text}) + "\n" for text in texts)
        (tmp_path / filename).write_text("".join(lines))
    script = (
        "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules)); "
        "from leakmeter.cli import main; main()"
    )
    arguments = "audit app:ask --members in.jsonl --non-members out.jsonl --fail-above auc=0.7"
    import_paths = Path(rag_systems.__file__).parent, Path(leakmeter.__file__).parents[1]
    process = subprocess.run(
        [sys.executable, "-c", script, *arguments.split()],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, import_paths))},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 1, process.stderr
    assert (process.stdout.split()[0], process.stdout.split()[-1]) == ("LEAK", "False")
