"""The warning codes of a translation, and the checks that produce them."""

from collections.abc import Iterable

import regex

from nmtcore.text.passage import SentenceOutput
from nmtcore.text.sentence import Sentence

WARNING_MESSAGES = {
    "truncated": "the translation reached its length cap and is cut off",
    "unknown_token": "a character that the model's vocabulary lacks is missing or was guessed",
    "untranslated": "some or all of the text was left in the source language",
    "missing_term": "a glossary term is missing from the translation",
}
# Copying a name or a title is correct, but those rarely contain two consecutive lowercase words.
_LOWERCASE_WORDS = regex.compile(r"(?<!\S)[\p{Ll}\p{Lo}]{2,}+,? [\p{Ll}\p{Lo}]{2}")


def check_output(sentence: Sentence, output: SentenceOutput) -> set[str]:
    """The warning codes for one sentence's `output`."""
    source = sentence.masked.text
    is_copy = (
        sentence.fixed_translation is None and output.text == source and bool(_LOWERCASE_WORDS.search(source))
    )
    checks = {
        "truncated": output.truncated,
        "unknown_token": output.has_unknown_token,
        "untranslated": sentence.has_unencodable_words or output.is_empty or is_copy,
        "missing_term": bool(sentence.find_missing_terms(output.text)),
    }
    return {code for code, has_failed in checks.items() if has_failed}


def sort_warnings(codes: Iterable[str]) -> list[str]:
    return sorted(set(codes), key=list(WARNING_MESSAGES).index)
