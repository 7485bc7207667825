"""Finding the Python blocks and the leakmeter commands in a page of Markdown."""

import re
import shlex
from dataclasses import dataclass, field
from itertools import dropwhile, groupby

import yaml
from markdown_it import MarkdownIt

# What may precede the program: a shell prompt, a variable assignment, or `python -m`.
_PREFIX_PATTERN = re.compile(r"\$|\w+=.*|\S*python3?|-m")


@dataclass(frozen=True)
class Example:
    """A block of Python, or the commands of one block, which run in order in one directory."""

    location: str = field(compare=False)
    python: str = ""
    commands: tuple[str, ...] = ()

    @property
    def text(self):
        return self.python or "\n".join(self.commands)


def iter_examples(page, name):
    """Yield each example in the Markdown text `page`, located by the filename `name`."""
    for token in MarkdownIt().enable("table").parse(page):
        scripts = [span.content for span in token.children or () if span.type == "code_inline"]
        if token.type in ("fence", "code_block"):
            scripts = [token.content]
        if token.info.startswith("py"):
            yield Example(f"{name}:{token.map[0] + 1}", python=token.content)
            continue
        if token.info in ("yaml", "yml"):
            scripts = ["\n".join(_iter_workflow_scripts(yaml.safe_load(token.content)))]
        for script in scripts:
            if commands := tuple(_iter_commands(script)):
                yield Example(f"{name}:{token.map[0] + 1}", commands=commands)


def _iter_workflow_scripts(workflow):
    if isinstance(workflow, dict):
        yield workflow.get("run", "")
        workflow = list(workflow.values())
    for child in workflow if isinstance(workflow, list) else ():
        yield from _iter_workflow_scripts(child)


def _iter_commands(script):
    """Yield the arguments of each leakmeter command, without pipes, redirections and comments."""
    for line in script.replace("\\\n", " ").splitlines():
        if not re.search(r"\bleakmeter ", line):
            continue
        words = shlex.shlex(line, posix=True, punctuation_chars=True)
        words.whitespace_split = True
        for _, call in groupby(words, lambda word: set(word) <= set("|&;<>")):
            program, *arguments = [*dropwhile(_PREFIX_PATTERN.fullmatch, call)] or [""]
            if program.rpartition("/")[2] == "leakmeter" and arguments:
                yield shlex.join(arguments)
