"""TMX inline codes: the elements of a segment that hold the original document's markup, not its text."""

import regex

# Whether an element separates words when its type and content are inconclusive.
# XLIFF elements are included, because CAT tools write them into TMX.
SEPARATES_BY_DEFAULT = {
    **dict.fromkeys(("ph", "it", "ut", "x", "br", "lb"), True),
    **dict.fromkeys(("bpt", "ept", "bx", "ex"), False),
}
SEPARATOR = "\0"  # Marks a word-separating code. NUL cannot occur in XML.

# These two patterns match a `type` attribute, an HTML or Office tag, or an RTF control word.
_BREAK_PATTERN = regex.compile(
    r"^(x-)?(lb|pb|cb|br|tab)$"
    r"|</?(\w+:)?(br|hr|p|div|li|dt|dd|td|th|tr|h[1-6]|tab|line-break)\b"
    r"|\\(line|par|tab|cell|page)\b",
    regex.IGNORECASE,
)
_FORMATTING_PATTERN = regex.compile(
    r"^(x-)?(bold|italic|ulined|underlined?|font|color|scap)$"
    r"|</?(b|i|u|em|strong|span|font|cf|sub|sup|wbr)\b"
    r"|\\(b|i|ul|sub|super|cf|fs?)\d*\b"
    r"|^(\}|[&_]|&amp;|&shy;|\xad|\\-)$",  # the end of an RTF group, an accelerator, a soft hyphen
    regex.IGNORECASE,
)
_SEPARATOR_BETWEEN_WORDS_PATTERN = regex.compile(
    rf"""{SEPARATOR}(?<=[\w\p{{Term}}\p{{Pe}}…%]["”“»«]?.){SEPARATOR}*+(?=[\p{{Ps}}\p{{Sc}}"“«»¿¡]?\w)"""
)


def separates_words(element: str, code_type: str, content: str) -> bool:
    """Whether an inline element represents whitespace, as a line break does and bold formatting does not."""
    if _BREAK_PATTERN.search(code_type) or _BREAK_PATTERN.search(content):
        return True
    return SEPARATES_BY_DEFAULT[element] and not (
        _FORMATTING_PATTERN.search(code_type) or _FORMATTING_PATTERN.search(content)
    )


def resolve_separators(text: str) -> str:
    """Replace `SEPARATOR` with a space between two words, and remove it elsewhere."""
    return (
        _SEPARATOR_BETWEEN_WORDS_PATTERN.sub(" ", text).replace(SEPARATOR, "") if SEPARATOR in text else text
    )
