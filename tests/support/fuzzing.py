"""Hypothesis settings, and strategies that generate malformed input."""

from copy import deepcopy

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st


def limit_examples(example_count):
    """Return deterministic Hypothesis settings that run `example_count` examples."""
    return settings(
        max_examples=example_count,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )


def join_fragments(*fragments, max_size=25):
    """Return a strategy for concatenations of at most `max_size` of `fragments`."""
    return st.lists(st.sampled_from(fragments), max_size=max_size).map("".join)


def generate_json(*words):
    """Return a strategy for JSON values whose keys, and many of whose strings, are `words`."""
    word = st.sampled_from(words)
    scalars = word | st.sampled_from([None, True, 0, 1, -1, 0.5, 10**30, float("nan"), "", "x"])
    return st.recursive(
        scalars,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(word, inner, max_size=4),
        max_leaves=10,
    )


@st.composite
def mutate_json(draw, document, words=("x",)):
    """Draw a copy of `document` with one node replaced or removed."""
    parent, key = (root := [deepcopy(document)]), 0
    while isinstance(parent[key], list | dict) and parent[key] and draw(st.integers(0, 7)) < 7:
        parent = parent[key]
        key = draw(st.sampled_from(list(parent) if type(parent) is dict else range(len(parent))))
    if parent is not root and draw(st.booleans()):
        del parent[key]
    else:
        parent[key] = draw(generate_json(*words))
    return root[0]


def corrupt_bytes(content):
    """Return a strategy for `content` with up to three bytes changed, or truncated."""

    def apply_edits(edits):
        corrupted = bytearray(content)
        for offset, byte in edits:
            corrupted[offset] = byte
        return bytes(corrupted)

    offsets = st.integers(0, len(content) - 1)
    edits = st.lists(st.tuples(offsets, st.integers(0, 255)), min_size=1, max_size=3)
    return edits.map(apply_edits) | offsets.map(lambda end: content[:end])
