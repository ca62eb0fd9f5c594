"""Restoring out-of-vocabulary letters that a model outputs as <unk>, such as Ä and Ö in T5.

A word that also occurs in the source is copied from it. Otherwise the model scores the word with each of
the target language's missing letters, in a spelling that the tokenizer can encode: Ö as ö, œ as oe.
"""

import functools
import gettext
import unicodedata
from collections.abc import Callable, Sequence
from typing import NamedTuple

import pycountry
import regex

from nmtcore.languages import get_base_language
from nmtcore.model.tokenizer import UNKNOWN, Tokenizer

# The letters beyond a to z, by language.
_ALPHABETS = {
    "ca": "àçèéíïòóúü",
    "cs": "áčďéěíňóřšťúůýž",
    "da": "åæø",
    "de": "äöüß",
    "es": "áéíñóúü",
    "fi": "äö",
    "fr": "àâçèéêëîïôœùûü",
    "hr": "čćđšž",
    "hu": "áéíóöőúüű",
    "it": "àèéìòù",
    "nl": "éëïöü",
    "no": "åæø",
    "pl": "ąćęłńóśźż",
    "pt": "àáâãçéêíóôõú",
    "ro": "ăâîșț",
    "sv": "åäö",
    "tr": "çğıöşü",
}
_NEVER_INITIAL = {"fr": "ëïùû", "ro": "â"}
_ONE_LETTER_WORDS = "àè"
_ASCII_SPELLINGS = {"œ": "oe", "æ": "ae", "ø": "o", "ł": "l", "đ": "d", "ı": "i", "ß": "ss"}
_WORD = regex.compile(rf"[\p{{L}}\p{{M}}{UNKNOWN}]++")
_SENTENCE_START = regex.compile(r"[\p{P}\s]*+")
_STEM_LENGTH = 5
MAX_SCORED_WORDS = 8  # for each translation; a model that loops on <unk> must not cost hundreds of passes
# Below this log-probability margin the best candidate is uncertain. An unaccented form is weaker evidence.
MIN_MARGIN, MIN_UNACCENTED_MARGIN = 1.0, 3.0

ScorePairs = Callable[[list[tuple[Sequence[int], Sequence[int]]]], list[float]]


class DecodedText(NamedTuple):
    source_text: str
    source_ids: Sequence[int]
    text: str  # with UNKNOWN for each <unk>


class RestoredText(NamedTuple):
    text: str
    is_uncertain: bool  # A character was dropped, or was selected with a small margin.


class _Candidate(NamedTuple):
    word: str
    encodable_form: str  # the spelling that is scored


@functools.lru_cache(64)
def _get_country_stems(language: str) -> frozenset[str]:
    """Prefixes of country names. These are not seen in lowercase in training, so scores cannot rank them."""
    names = gettext.translation("iso3166-1", pycountry.LOCALES_DIR, [language], fallback=True)
    return frozenset(names.gettext(country.name)[:_STEM_LENGTH] for country in pycountry.countries)


def _complete_from_source(word: str, source_text: str, tokenizer: Tokenizer) -> list[_Candidate]:
    """The source's words that the tokenizer would round-trip to `word`."""
    words = dict.fromkeys(_WORD.findall(source_text) if word.strip(UNKNOWN) else ())
    return [
        _Candidate(candidate, candidate)
        for candidate in words
        if not candidate.isascii()
        and tokenizer.decode(tokenizer.encode_target([candidate])[0], UNKNOWN) == word
    ]


def _complete_from_alphabet(word: str, prefix: str, tokenizer: Tokenizer, language: str) -> list[_Candidate]:
    """`word`, which follows `prefix`, with each letter of `language` that the vocabulary lacks."""
    left, _, right = word.partition(UNKNOWN)
    letters = _ALPHABETS.get(language, "")
    is_sentence_start = bool(_SENTENCE_START.fullmatch(prefix))
    candidates = []
    for letter in letters if UNKNOWN not in right else ():
        if not left and letter in _NEVER_INITIAL.get(language, ""):
            continue
        if word == UNKNOWN and not (is_sentence_start and letter in _ONE_LETTER_WORDS):
            continue
        is_encodable = tokenizer.is_pretrained_character(letter)
        is_uppercase = (left + right).isupper() and len(left + right) > 1
        restored = (
            letter.upper() if is_uppercase or not left and (is_encodable or is_sentence_start) else letter
        )
        if len(restored) == 1 and not tokenizer.is_pretrained_character(restored):
            form = (
                letter
                if is_encodable
                else _ASCII_SPELLINGS.get(letter, unicodedata.normalize("NFD", letter)[0])
            )
            candidates.append(_Candidate(left + restored + right, left + form + right))
    return candidates


def _list_candidates(
    match: regex.Match[str], source_text: str, tokenizer: Tokenizer, language: str
) -> list[_Candidate]:
    if copies := _complete_from_source(match[0], source_text, tokenizer):
        return copies[:1]
    candidates = _complete_from_alphabet(match[0], match.string[: match.start()], tokenizer, language)
    stems = _get_country_stems(language)
    if countries := [candidate for candidate in candidates if candidate.word[:_STEM_LENGTH] in stems]:
        return countries
    # The source may spell a name without the accent that it has in the output: Skoda for Škoda.
    names = [name for name in _WORD.findall(source_text)[1:] if name.istitle() and len(name) >= _STEM_LENGTH]
    return candidates + [_Candidate(name, name) for name in set(names) if UNKNOWN + name[1:] == match[0]]


def restore_unknown_tokens(
    translations: Sequence[DecodedText], tokenizer: Tokenizer, language: str, score_pairs: ScorePairs
) -> list[RestoredText]:
    """The `translations` into `language` without UNKNOWN. `score_pairs` returns log-probabilities."""
    pairs: list[tuple[Sequence[int], Sequence[int]]] = []
    candidates_by_translation: list[dict[int, list[_Candidate]]] = []  # keyed by the word's offset
    for source_text, source_ids, text in translations:
        candidates_by_translation.append({})
        for match in [match for match in _WORD.finditer(text) if UNKNOWN in match[0]][:MAX_SCORED_WORDS]:
            candidates = _list_candidates(match, source_text, tokenizer, get_base_language(language))
            candidates_by_translation[-1][match.start()] = candidates
            if len(candidates) > 1:
                prefixes = [text[: match.start()] + candidate.encodable_form for candidate in candidates]
                pairs += [(source_ids, ids[:-1]) for ids in tokenizer.encode_target(prefixes)]
    scores = iter(score_pairs(pairs) if pairs else [])

    def restore_text(text: str, candidates_by_offset: dict[int, list[_Candidate]]) -> RestoredText:
        words, is_uncertain = {}, False
        for offset, candidates in candidates_by_offset.items():
            if len(candidates) > 1:
                ranked = sorted(((next(scores), candidate) for candidate in candidates), reverse=True)
                (best_score, best), (second_score, _) = ranked[:2]
                has_accent = best.word.lower() == best.encodable_form.lower()
                is_uncertain |= best_score - second_score < (
                    MIN_MARGIN if has_accent else MIN_UNACCENTED_MARGIN
                )
                words[offset] = best.word
            elif candidates:
                words[offset] = candidates[0].word
        text = _WORD.sub(lambda match: words.get(match.start(), match[0]), text)
        is_uncertain |= UNKNOWN in text
        return RestoredText(regex.sub(" {2,}", " ", text.replace(UNKNOWN, "")).strip(" "), is_uncertain)

    return [
        restore_text(translation.text, candidates_by_offset)
        for translation, candidates_by_offset in zip(translations, candidates_by_translation, strict=True)
    ]
