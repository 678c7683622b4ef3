"""An endpoint's API key, which no output may show. Reproducers quote this, so it needs only Python."""

import os

_TELLING = 8
"""So many of its characters in a row count as the key, since a server may echo it cut short or escaped."""


def api_key() -> str:
    """Without the line ending that a file has left on it."""
    return os.environ.get("KVCHECK_API_KEY", "").strip()


def redacted(text: str) -> str:
    key = api_key()
    if not key:
        return text
    size = min(len(key), _TELLING)
    pieces = {key[i : i + size] for i in range(len(key) - size + 1)}
    hidden = {i + j for i in range(len(text)) if text[i : i + size] in pieces for j in range(size)}
    return "".join("*" if i in hidden else letter for i, letter in enumerate(text))
