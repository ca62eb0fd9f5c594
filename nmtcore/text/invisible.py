"""Characters and markup that only control line breaks or text direction, and disrupt tokenization."""

import regex

from nmtcore.text.words import UNSPACED_CHARACTER

# Soft hyphen, grapheme and word joiners, bidirectional controls, invisible operators and byte order mark.
_FORMAT_CONTROLS = r"\xad\u034f\u061c\u200e\u200f\u202a-\u202e\u2060-\u2064\u2066-\u206f\ufeff"
# U+200C and U+200D only control ligatures in these scripts. In Persian, Indic scripts and emoji they are
# orthographic, and stay. So does U+200B inside a script without spaces: in Khmer or Thai it separates words.
_ALPHABETIC_LETTER = r"[\p{Latin}\p{Greek}\p{Cyrillic}]"
_REMOVED_FROM_INPUT = regex.compile(
    rf"[{_FORMAT_CONTROLS}]"
    rf"|(?<={_ALPHABETIC_LETTER})[\u200c\u200d](?={_ALPHABETIC_LETTER})"
    rf"|(?<!{UNSPACED_CHARACTER.pattern})\u200b|\u200b(?!{UNSPACED_CHARACTER.pattern})"
)
# Glossary matching also ignores the zero-width characters that stay in the input.
IGNORED_IN_TERMS = regex.compile(rf"[{_FORMAT_CONTROLS}\u180e\u200b-\u200d]")
_HYPHENATION_MARKUP = regex.compile(
    r"(?<=\p{L})(?:&shy;|&#0*173;|&#x0*ad;|<wbr ?/?>)++(?=\p{L})", regex.IGNORECASE
)


def remove_invisible(text: str) -> str:
    """`text` without soft hyphens, zero-width spaces and bidirectional controls."""
    return text if text.isascii() else _REMOVED_FROM_INPUT.sub("", text)


def remove_hyphenation_markup(text: str) -> str:
    """Plain `text` without `&shy;` or `<wbr>` inside its words."""
    return _HYPHENATION_MARKUP.sub("", text) if "&" in text or "<" in text else text
