"""Keyed tokens such as [email:5d41402abc4b2a76], which stand for redacted values."""

import re
from typing import Final

# A digest always has a letter, so that a card number in brackets is never taken for a token.
TOKEN: Final = re.compile(r"\[(?P<kind>[a-z_]{1,24}):(?![0-9]{16})(?P<digest>[0-9a-f]{16})\]")

DECLARED: Final = "redacted"
NAMED_SECRET: Final = "secret"

CREDENTIAL_KINDS: Final = frozenset(
    {"api_key", "bearer", "jwt", "private_key", "url_password", NAMED_SECRET}
)
KINDS: Final = CREDENTIAL_KINDS | {
    "credential",
    "card",
    "chinese_id",
    "email",
    "iban",
    "phone",
    "ssn",
}
OPAQUE_KINDS: Final = frozenset({DECLARED, NAMED_SECRET})


def token_digest(value: str) -> str | None:
    """Return the digest if the whole string is a token."""
    if "[" in value and (token := TOKEN.fullmatch(value)):
        return token["digest"]
    return None
