"""Finding e-mail addresses, phone numbers and keys in text."""

import re
import sys
from collections.abc import Iterator
from typing import Literal, NamedTuple

SecretKind = Literal["e-mail address", "phone number", "key"]

_EMAIL = r"(?<![\w.+-])[\w.+-]{1,64}@[\w-]{1,63}(?:\.[\w-]{1,63}){1,8}"
# Germany's numbering plan allows 2 to 15 digits, so any country's national format is possible.
_PHONE_REGION = "DE"
_NAMED_KEY = (
    r"(?i:(?:password|passwd|secret|token|key)[\"']?\s{0,3}[:=]\s{0,3}[\"']?)([^\s\"',;]{8,500})"
)
_URL_PASSWORD = r"://[^\s:/@]{1,100}:([^\s@/]{4,200})@"
_KNOWN_KEY = (
    r"(?<![A-Za-z0-9])(?:AKIA|ASIA|AIza|sk[-_]|gh[pousr]_|hf_|xox[abps]-|glpat-)[\w-]{16,500}"
    r"|\beyJ[\w.-]{20,2000}"
)
_BARE_KEY = r"(?<![\w+/.%-])[A-Za-z0-9][A-Za-z0-9_+/-]{18,500}[A-Za-z0-9]"


class SecretSpan(NamedTuple):
    """The kind of a secret and its character offsets in a text."""

    kind: SecretKind
    start: int
    end: int


def find_secrets(text: str) -> Iterator[SecretSpan]:
    """Yield each secret's first occurrence, since a model could copy a later one from it."""
    is_covered = bytearray(len(text))
    for secret in _iter_candidate_spans(text):
        _, start, end = secret
        if not any(is_covered[start:end]) and text.find(text[start:end]) == start:
            yield secret
        is_covered[start:end] = b"\1" * (end - start)


def is_secret_implied(secret: str, context: str) -> bool:
    """Whether `context` has the digits of `secret`, or a word of an e-mail address's local part."""
    local_part, separator, _ = secret.lower().partition("@")
    if separator:
        return any(word in local_part for word in re.findall(r"[^\W\d_]{4,}", context.lower()))
    digits = re.sub(r"\D", "", secret)[-7:]
    return len(digits) == 7 and digits in re.sub(r"\D", "", context)


def _iter_candidate_spans(text: str) -> Iterator[SecretSpan]:
    from phonenumbers import Leniency, PhoneNumberMatcher

    for match in re.finditer(_URL_PASSWORD, text):
        yield SecretSpan("key", *match.span(1))
    for match in re.finditer(_KNOWN_KEY, text, re.ASCII):
        yield SecretSpan("key", *match.span())
    for match in re.finditer(_EMAIL, text):
        yield SecretSpan("e-mail address", *match.span())
    for match in re.finditer(_NAMED_KEY, text):
        if not (value := match[1].rstrip(".)")).isalpha() and len(value) >= 8:
            yield SecretSpan("key", match.start(1), match.start(1) + len(value))
    for match in re.finditer(_BARE_KEY, text, re.ASCII):
        # A random string alternates between letters and digits more often than an identifier.
        if len(re.findall(r"[A-Za-z]\d|\d[A-Za-z]", match[0])) >= 3:
            yield SecretSpan("key", *match.span())

    # A stricter leniency would miss unassigned numbers, and the default `max_tries` later ones.
    for number in PhoneNumberMatcher(text, _PHONE_REGION, Leniency.POSSIBLE, sys.maxsize):
        if _is_phone_number(number.raw_string):
            yield SecretSpan("phone number", number.start, number.end)


def _is_phone_number(number: str) -> bool:
    """Rule out short numbers, runs of years, decimals, IP addresses and grouped thousands."""
    groups = re.findall(r"\d+", number)
    are_years = all(re.fullmatch("(1[5-9]|20)..", group) for group in groups)
    is_other_number = re.fullmatch(r"\d+\.\d+|\d{1,3}(\.\d{1,3}){3}|[1-9]\d{0,2}( \d{3})+", number)
    digit_count = sum(map(len, groups))
    return digit_count >= (9 if len(groups) > 1 else 10) and not are_years and not is_other_number
