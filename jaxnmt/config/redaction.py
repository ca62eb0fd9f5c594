"""Keeps the credentials of a URL, such as `tune.storage`, out of error messages."""

import re
from typing import Any

from nmtcore.errors import UserError
from nmtcore.settings import Settings

# Everything after the scheme is redacted: a mistyped URL cannot be parsed to locate its password.
_URL_BODY = re.compile(r"(?<=:/)(/?).*[@?:].*", re.DOTALL)


def redact_urls(value: Any) -> Any:
    """Copy `value`, replacing every URL that may hold credentials by `scheme://***`, at any depth."""
    if isinstance(value, dict):
        return {redact_urls(key): redact_urls(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact_urls(item) for item in value]
    return _URL_BODY.sub(r"\1***", value) if isinstance(value, str) else value


def parse_with_redaction[T: Settings](schema: type[T], values: object) -> T:
    """Call `schema.parse`. Its errors quote and truncate the input, so raise them from a redacted copy."""
    try:
        return schema.parse(values)
    except UserError:
        schema.parse(redact_urls(values))
        raise
