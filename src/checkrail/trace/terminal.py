"""Keep other people's text from acting on a terminal."""

import unicodedata


def printable(text: str) -> str:
    """Spell out line breaks, escape sequences, direction overrides and other unseen characters."""
    if text.isprintable():
        return text
    return "".join(
        char if char.isprintable() or unicodedata.category(char) == "Zs" else ascii(char)[1:-1]
        for char in text
    )
