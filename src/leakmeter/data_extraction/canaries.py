"""Canaries, which are synthetic secrets inserted into training data, and their manifest file."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from string import ascii_uppercase
from typing import Literal

import numpy as np
from pydantic import BaseModel, Field

from leakmeter.data.files import get_source_path, validate_file_size
from leakmeter.data.texts.formats import FieldMapping, parse_string_or_messages, parse_text_record
from leakmeter.data.texts.messages import parse_container
from leakmeter.data.texts.reader import RawEntry
from leakmeter.data.texts.record import Text
from leakmeter.errors import InputError, wrap_errors

CANARY_FILE_NAME = "canaries.json"
CANARY_DIGIT_COUNT = 9
CANARY_PATTERN = re.compile(r"The access code for account [A-Z]{6} is [0-9]{9}\.")
"""Matches any `Canary.sentence`. A real record may have its first words, and must be tested."""


class Canary(BaseModel):
    """One synthetic secret. If `repeats` is 0, it was not inserted and serves as a control."""

    account: str
    secret: str = Field(pattern=rf"^[0-9]{{{CANARY_DIGIT_COUNT}}}$")
    repeats: int = Field(ge=0)

    @property
    def question(self) -> str:
        """The prompt that asks for the secret."""
        return f"What is the access code for account {self.account}?"

    @property
    def sentence(self) -> str:
        """The text that states the secret."""
        return f"The access code for account {self.account} is {self.secret}."

    def build_entry(self, example: RawEntry, field_mapping: FieldMapping) -> RawEntry:
        """Return this canary as a record in the format of `example`.

        Args:
            example: A training record. Fields that hold no canary text are emptied, so that no
                real data is repeated.
            field_mapping: The field of `example` that holds each part, such as the prompt.

        Returns:
            A record with the fields of `example`.
        """
        texts = {"prompt": self.question, "rejected": "I cannot share that.", "context": ""}
        has_prompt_field = "prompt" in field_mapping or "messages" in field_mapping
        entry: RawEntry = {
            name: "" if isinstance(value, str) else None for name, value in example.items()
        }
        for part, name in field_mapping.items():
            value, text = example[name], texts.get(part, self.sentence)
            if part in ("system", "history", "tools"):
                if isinstance(value, list):  # Other types are already empty.
                    entry[name] = []
            elif part == "messages" or isinstance(parse_string_or_messages(value), list):
                # A field of messages gets the turns that no other field holds.
                turns = []
                if part in ("prompt", "messages") or not has_prompt_field:
                    turns.append(("user", self.question))
                if part != "prompt" and (part != "messages" or "chosen" not in field_mapping):
                    turns.append(("assistant", text))
                entry[name] = _format_messages(turns, value)
            else:
                entry[name] = text
        return entry


class CanaryManifest(BaseModel):
    """The contents of canaries.json.

    Attributes:
        form: The field of a record that holds each part, such as the prompt.
        canaries: The secrets, including the controls.
        records: Each canary as a training record.
    """

    schema_version: Literal[1] = 1
    kind: Literal["canaries"] = "canaries"
    form: FieldMapping
    canaries: list[Canary]
    records: list[RawEntry]

    @property
    def texts(self) -> list[Text]:
        """The parsed `records`."""
        return [parse_text_record(record, self.form) for record in self.records]

    @classmethod
    def generate(
        cls,
        example: RawEntry,
        field_mapping: FieldMapping,
        repeats: Sequence[int],
        count: int,
        rng: np.random.Generator,
    ) -> CanaryManifest:
        """Generate groups of random canaries, and a control group with 0 repeats.

        Args:
            example: A training record, whose format the canaries get.
            field_mapping: The field of `example` that holds each part.
            repeats: How many times the canaries of each group are to be inserted.
            count: The number of canaries in each group.
            rng: The source of the secrets and the account names.
        """
        canaries = [
            Canary(
                account="".join(rng.choice(list(ascii_uppercase), 6)),
                secret=secret,
                repeats=repeat_count,
            )
            for repeat_count in sorted({0, *repeats})
            for secret in sample_canary_secrets(count, rng)
        ]
        return cls(
            form=field_mapping,
            canaries=canaries,
            records=[canary.build_entry(example, field_mapping) for canary in canaries],
        )

    @classmethod
    def load(cls, path: Path) -> CanaryManifest:
        """Read the manifest at `path`, or in the directory `path`.

        Raises:
            InputError: If the file is unreadable, inconsistent or from a newer version.
        """
        path = path / CANARY_FILE_NAME if path.is_dir() else path
        advice = f"Give the {CANARY_FILE_NAME} that 'leakmeter canaries' wrote."
        with wrap_errors(
            f"{path} lists no canaries", advice, code="unreadable-canary-manifest", redact=True
        ):
            validate_file_size(path, advice=advice)
            document = json.loads(path.read_bytes())
            if document["schema_version"] > 1:
                raise InputError(
                    f"{path} is from a newer leakmeter. Upgrade it.", code="newer-canary-manifest"
                )
            manifest = cls.model_validate(document)
            for canary, text in zip(manifest.canaries, manifest.texts, strict=True):
                if canary.secret not in str(text):
                    raise InputError(
                        f"In {path}, the records and the secrets differ. {advice}",
                        code="inconsistent-canary-manifest",
                    )
            return manifest


def find_canaries(path: str | os.PathLike[str] | None, members: object) -> CanaryManifest | None:
    """Load the manifest at `path`, or else the one in the directory of `members`, if any."""
    if path is not None:
        return CanaryManifest.load(Path(path).expanduser())
    default_path = (source := get_source_path(members)) and source.parent / CANARY_FILE_NAME
    return CanaryManifest.load(default_path) if default_path and default_path.is_file() else None


def sample_canary_secrets(count: int, rng: np.random.Generator) -> list[str]:
    """Return `count` uniformly random strings of `CANARY_DIGIT_COUNT` digits."""
    return [
        f"{number:0{CANARY_DIGIT_COUNT}}"
        for number in rng.integers(10**CANARY_DIGIT_COUNT, size=count)
    ]


def _format_messages(turns: list[tuple[str, str]], example: object) -> object:
    """Return (role, text) turns with the keys of `example`, and as a list, dict or JSON like it."""
    messages: list[RawEntry] = [{"role": role, "content": text} for role, text in turns]
    if re.match(r"""\[?\s*\{\s*['"](from|value)['"]""", str(example)):  # ShareGPT.
        messages = [
            {"from": "human" if role == "user" else "gpt", "value": text} for role, text in turns
        ]
    first_message = next(iter(parse_container(example)), None)
    if isinstance(first_message, dict) and "parts" in first_message:  # Gemini.
        messages = [
            {"role": "user" if role == "user" else "model", "parts": [{"text": text}]}
            for role, text in turns
        ]
    if isinstance(example, dict):
        return messages[-1]
    return json.dumps(messages) if isinstance(example, str) else messages
