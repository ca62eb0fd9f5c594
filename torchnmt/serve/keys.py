"""API keys, from the environment or from a file."""

import hmac
import os
import re
from collections.abc import Collection
from pathlib import Path

from nmtcore.errors import UserError
from nmtcore.readers.lines import read_lines

API_KEYS_VARIABLE = "TORCHNMT_API_KEYS"


def read_keys(path: Path | None = None) -> list[str]:
    """Read the keys in `path` and in TORCHNMT_API_KEYS.

    An empty file or variable raises UserError, because it would otherwise disable authentication.
    """
    lines_by_source: dict[object, list[str]] = {path: list(read_lines(path))} if path else {}
    if API_KEYS_VARIABLE in os.environ:
        lines_by_source[API_KEYS_VARIABLE] = [os.environ[API_KEYS_VARIABLE]]
    keys: list[str] = []
    for name, lines in lines_by_source.items():
        source_keys = [
            key.strip()
            for line in lines
            if not line.lstrip().startswith("#")
            for key in re.split("[,\n]", line)
        ]
        if any(
            len(key.split()) > 1 for key in source_keys
        ):  # Probably a heading, which must not become a key.
            raise UserError(
                f"{name}: a key has a space in it; write one key per line, and start a comment with #"
            )
        if not any(source_keys):
            raise UserError(f"{name} contains no API key")
        keys += filter(None, source_keys)
    return keys


def is_valid_key(candidate: object, keys: Collection[str]) -> bool:
    """Compare `candidate`, which may be any JSON value, with each of `keys` in constant time."""
    encoded = candidate.encode(errors="replace") if isinstance(candidate, str) else b""
    return any(hmac.compare_digest(encoded, key.encode()) for key in keys)
