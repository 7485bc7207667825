"""Validating JSON files against the schemas that are published in docs/schemas."""

import json
from functools import cache
from pathlib import Path

from jsonschema import Draft202012Validator

SCHEMA_DIRECTORY = Path(__file__).parents[2] / "docs/schemas"


def read_json(path):
    return json.loads(path.read_bytes())


@cache
def load_validator(kind):
    return Draft202012Validator(read_json(SCHEMA_DIRECTORY / f"{kind}.json"))


def validate_document(document, kind=None):
    """Raise ValidationError unless `document` fits the schema of `kind`, by default its own."""
    load_validator(kind or document["kind"]).validate(document)
