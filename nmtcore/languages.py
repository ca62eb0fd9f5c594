"""Language codes. A code is canonicalised (BCP 47) on input: from a corpus, a model config or a request."""

import functools
import gettext
import re
from collections.abc import Iterable
from typing import Annotated, Any, NamedTuple

import langcodes
import pycountry
from pydantic import AfterValidator

from nmtcore.errors import UserError

LANGUAGE_CODE = re.compile(r"[a-z]{2,3}(-[a-z0-9]{2,8})*")
# OPUS's own codes, which opus-mt models use as tags and as names of language groups.
_OPUS_CODES = {"pob": "pt-BR", "zhs": "zh-Hans", "zht": "zh-Hant"}
_OPUS_GROUPS = {"romance", "celtic", "north-eu", "scandinavia", "norway", "sami"}
_EQUIVALENT_LANGUAGES = {"nb": "no"}  # Text labelled Norwegian is nearly always Bokmål.
_CACHE_SIZE = 4096  # Bounded, because clients choose the codes.


class Language(NamedTuple):
    code: str  # ISO 639-3
    name: str  # in English


class Direction(NamedTuple):
    source: str
    target: str

    def __str__(self) -> str:
        return f"{self.source} to {self.target}"

    def canonicalize(self) -> "Direction":
        return Direction(*map(canonicalize_language, self))


CanonicalDirection = Annotated[Direction, AfterValidator(Direction.canonicalize)]


class _Subtags(NamedTuple):
    language: str
    script: str  # the most likely script if the code has no script subtag
    locale: tuple[str, ...]  # the region and the variants
    is_bare: bool  # The code has only a language subtag.


def lowercase_code(code: str) -> str:
    return code.strip().lower().replace("_", "-")


@functools.lru_cache(_CACHE_SIZE)
def canonicalize_language(code: str) -> str:
    """Return the BCP 47 form: `de` for `DE` or `deu`, `zh-Hant` for `cmn_Hant`.

    A `code` that is not a valid BCP 47 tag is only lower-cased.
    """
    code = lowercase_code(code)
    try:
        return langcodes.standardize_tag(_OPUS_CODES.get(code, code), macro=True)
    except ValueError:
        return code


@functools.lru_cache(_CACHE_SIZE)
def _parse_subtags(code: str) -> _Subtags:
    canonical = canonicalize_language(code)
    language, *subtags = canonical.split("-")
    try:
        script = langcodes.Language.get(canonical).maximize().script or ""
    except ValueError:
        script = ""
    locale = tuple(subtag.lower() for subtag in subtags if subtag != script)
    return _Subtags(_EQUIVALENT_LANGUAGES.get(language, language), script, locale, not subtags)


def get_base_language(code: str) -> str:
    """Return the language without script or region: `pt` for `pt_BR`, `no` for `nb`."""
    return _parse_subtags(code).language


def get_script(code: str) -> str:
    """Return the ISO 15924 script that the code names or implies: `Hant` for `zh-TW`, `Khmr` for `km`."""
    return _parse_subtags(code).script


def _find_iso_entry(code: str) -> Any:
    """Return pycountry's ISO 639-3 entry, or None for an unknown code or a special one such as `und`."""
    language_subtag = canonicalize_language(code).partition("-")[0]
    entry = pycountry.languages.get(
        **{"alpha_2" if len(language_subtag) == 2 else "alpha_3": language_subtag}
    )
    return None if entry is None or entry.scope == "S" else entry


def find_language(code: str) -> Language | None:
    """Return the language of `de`, `deu` or `de-AT`, or None for a language group or an unknown code."""
    entry = _find_iso_entry(code)
    return entry and Language(entry.alpha_3, entry.name.partition(" (")[0].removeprefix("Modern "))


@functools.lru_cache(_CACHE_SIZE)
def get_language_names(code: str, *locales: str) -> frozenset[str]:
    """Return a language's codes, and its names in English and in each of `locales`, in lower case."""
    names = {lowercase_code(code).partition("-")[0]}
    for equivalent in (code, get_base_language(code)):
        if language := find_language(equivalent):
            entry = _find_iso_entry(equivalent)
            names |= {
                *language,
                *(getattr(entry, key, language.code) for key in ("alpha_2", "bibliographic")),
            }
            for locale in locales:
                catalog = gettext.translation("iso639-3", pycountry.LOCALES_DIR, [locale[:2]], fallback=True)
                names.add(catalog.gettext(entry.name))
    return frozenset(name.lower() for name in names)


@functools.cache
def _get_two_letter_language_names() -> frozenset[str]:
    codes = [entry.alpha_2 for entry in pycountry.languages if hasattr(entry, "alpha_2")]
    return frozenset().union(*map(get_language_names, codes))


def is_language(word: str) -> bool:
    """Whether `word` is a code or the English name of a language that has a two-letter code."""
    return lowercase_code(word).partition("-")[0] in _get_two_letter_language_names()


def match_languages(requested: str, codes: Iterable[str]) -> list[str]:
    """Return the `codes` that best match `requested` after canonicalisation. English names match too.

    `en` matches `en-US`, and `en-US` matches `en` but not `en-GB`. `zh-Hans` matches `zh-CN`, not `zh-TW`.
    """
    expected = _parse_subtags(requested)

    def compute_distance(code: str) -> int | None:
        """Return 0 for the same tag, up to 3 for a compatible one, and None for a mismatch."""
        name, dash, subtags = lowercase_code(code).partition("-")
        if len(name) > 3 and name in get_language_names(requested):
            code = canonicalize_language(requested).partition("-")[0] + dash + subtags
        actual = _parse_subtags(code)
        if actual.language != expected.language:
            return None
        if canonicalize_language(code) == canonicalize_language(requested):
            return 0
        has_compatible_locale = all(a == b for a, b in zip(actual.locale, expected.locale, strict=False))
        if actual.script == expected.script and has_compatible_locale:
            return 1 if actual.locale == expected.locale else 2
        return 3 if actual.is_bare or expected.is_bare else None

    distances = {code: distance for code in codes if (distance := compute_distance(code)) is not None}
    return [code for code, distance in distances.items() if distance == min(distances.values())]


def match_targets(requested: str, codes: Iterable[str]) -> list[str]:
    """Like `match_languages`, but a requested script must match: `zh-TW` does not match plain `zh`."""
    expected = _parse_subtags(requested)
    return [
        code
        for code in match_languages(requested, codes)
        if expected.is_bare or get_script(code) == expected.script
    ]


def is_macrolanguage(code: str) -> bool:
    """Whether ISO 639-3 divides this language into several, as it does Chinese or Arabic."""
    return getattr(_find_iso_entry(code), "scope", "") == "M"


def is_language_group(code: str) -> bool:
    """Whether `code` names no single language: `mul`, `und`, an ISO 639-5 family, or an OPUS group."""
    code = lowercase_code(code)
    return code in {"mul", "und", *_OPUS_GROUPS} or bool(pycountry.language_families.get(alpha_3=code))


def accepts_source(model_source: str, requested: str) -> bool:
    """Whether a model whose source language is `model_source` accepts text in `requested`.

    A language group accepts any known language; membership is not checked.
    """
    if match_languages(requested, [model_source]):
        return True
    return is_language_group(model_source) and find_language(requested) is not None


def choose_source(requested: str, directions: Iterable[Direction]) -> str:
    """Return the canonical source language for `requested`. Raise UserError if no direction accepts it."""
    sources = dict.fromkeys(direction.source for direction in directions)
    if matches := match_languages(requested, sources):
        return matches[0]
    if not any(accepts_source(source, requested) for source in sources):
        raise UserError(f"the model translates from {', '.join(sources)}, not '{requested:.20}'")
    return canonicalize_language(requested)


def choose_target(requested: str, directions: Iterable[Direction]) -> str:
    """Return the target language that matches `requested`. Raise UserError unless exactly one does."""
    targets = dict.fromkeys(direction.target for direction in directions)
    if len(matches := match_targets(requested, targets)) != 1:
        raise UserError(f"the model translates into {', '.join(targets)}, not '{requested:.20}'")
    return matches[0]
