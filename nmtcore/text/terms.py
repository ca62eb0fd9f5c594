"""Whether a translation contains a glossary term."""

import functools

import regex
import snowballstemmer

from nmtcore.languages import find_language, get_base_language
from nmtcore.text.words import WORD_CHARACTER

_WORD_CHARACTERS = regex.compile(f"{WORD_CHARACTER.pattern}*+")
_LAST_WORD = regex.compile(f"(?r){WORD_CHARACTER.pattern}*+$")
_HANGUL = regex.compile(r"\p{Hangul}+")


@functools.lru_cache(4096)
def _is_inflection(word: str, suffix: str, language_code: str) -> bool:
    """Whether `word + suffix` is a form of `word`: "Rades" is one of "Rad", and "Radio" is not."""
    if suffix == "s" or _HANGUL.fullmatch(suffix):  # Stemmers miss these plurals and Korean particles.
        return True
    language = find_language(get_base_language(language_code))
    if not language or language.name.lower() not in snowballstemmer.algorithms():
        return False
    base_stem, stem = snowballstemmer.stemmer(language.name.lower()).stemWords(
        [word.lower(), (word + suffix).lower()]
    )
    return stem in (base_stem, word.lower())


def contains_term(text: str, term: str, language: str) -> bool:
    """Match `term` as whole words. It may have an inflectional suffix, and be capitalised at offset 0."""
    starts = [match.start() for match in regex.finditer(regex.escape(term), text)]
    if text.startswith(capitalized := term[0].upper() + term[1:]) and len(capitalized) == len(term):
        starts.append(0)
    last_word = _LAST_WORD.search(term)[0]  # type: ignore[index]
    for start in starts:
        if start and WORD_CHARACTER.match(term) and WORD_CHARACTER.match(text, start - 1):
            continue
        suffix = _WORD_CHARACTERS.match(text, start + len(term))[0]  # type: ignore[index]
        if not (last_word and suffix) or _is_inflection(last_word, suffix, language):
            return True
    return False
