"""Model extraction.

Each attack yields successive surrogates until it ends or the budget is exhausted.
"""

from functools import partial

from leakmeter.core.attacks import attack

copying_attack = partial(
    attack,
    family="extraction",
    paper="Tramèr et al. 2016",
    stage="deployment",
    assumes="some rows of the right kind, and the model's answers to rows of their choice",
    reads_labels=False,
    taxonomy=("OWASP ML05:2023",),
)
"""Declares an extraction attack. It takes any keyword of `attack`."""

label_only_extraction_attack = partial(
    copying_attack,
    knowledge="black",
    assumes="some rows of the right kind, and the model's labels for rows of their choice",
)
