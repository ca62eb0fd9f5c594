"""Parsing HTML into passages of plain text to translate, and markup that is copied verbatim."""

import collections
import dataclasses
import html
import html.parser
import itertools
import re
from collections.abc import Iterator
from typing import Literal

from nmtcore.errors import UserError
from nmtcore.text.invisible import remove_invisible
from nmtcore.text.protection import NON_WORD_SENTINELS, WORD_SENTINELS

MAX_DEPTH = 200  # of nested inline elements
MAX_ATTRIBUTES = 1000  # of one tag


def _parse_tag_names(names: str) -> frozenset[str]:
    return frozenset(names.split())


_INLINE_TAGS = _parse_tag_names(
    "a abbr b bdi bdo big cite code data del dfn em font i img input ins kbd mark math q s samp small span "
    "strike strong sub sup svg time tt u var wbr"
)
_VERBATIM_TAGS = _parse_tag_names("code kbd math pre samp script style sub sup svg textarea tt var xmp")
_VOID_TAGS = _parse_tag_names("area base br col embed hr img input link meta source track wbr")
_IMPLICITLY_CLOSED_BY = {  # elements with an optional end tag -> the start tags that close them
    **dict.fromkeys(["dd", "dt"], _parse_tag_names("dd dt")),
    **dict.fromkeys(["td", "th"], _parse_tag_names("td th tr")),
    **{name: _parse_tag_names(name) for name in ("li", "option", "tr")},
    "p": _parse_tag_names(
        "address article aside blockquote dd details div dl dt fieldset figure footer form h1 h2 h3 h4 h5 h6 "
        "header hr li main nav ol p pre section table td th tr ul"
    ),
}
_LINK = re.compile(r"</?a\b", re.IGNORECASE)
_WORD_BREAK = re.compile(r"<wbr\b[^>]*>", re.IGNORECASE)
# HTMLParser matches a whole tag in one call that holds the GIL. This pattern stops at the limit.
# A long run of whitespace is as slow as attributes, so it counts too.
_OVERSIZED_TAG = re.compile(
    r"""</?[a-zA-Z] [^\s/>]*+ (?>
        [\s/]{16} | [\s/]*+ [^\s/>] [^\s/>=]*+ (?: \s*+ = \s*+ (?> "[^"]*+" | '[^']*+' | [^\s>]*+ ) )?+
    )"""
    f"{{{MAX_ATTRIBUTES + 1}}}",
    re.VERBOSE | re.ASCII,
)
_PRIVATE_USE = re.compile("[\U000f0000-\U0010ffff]")


@dataclasses.dataclass
class Element:
    """An inline element, such as <b> or <a>, whose content is translated."""

    start_tag: str
    end_tag: str
    start: int  # offset in its passage's text
    end: int = 0
    children: list["Element"] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Passage:
    """The plain text between two block-level tags, with its inline elements."""

    text: str
    elements: list[Element] = dataclasses.field(default_factory=list)
    markup: dict[int, str] = dataclasses.field(default_factory=dict)  # by its sentinel's code point in `text`


# boundary: markup that ends a passage. opening, closing: the tags of an inline Element.
# word, non_word: inline markup that is copied verbatim, and acts as a word (<code>) or does not (<img>).
_Role = Literal["text", "boundary", "opening", "closing", "word", "non_word"]
_Fragment = tuple[str, str]  # a role, and a substring of the HTML source


@dataclasses.dataclass
class _Token:
    start: int  # offset in the HTML source
    role: _Role
    name: str = ""
    last_index: int | None = None  # of its element's last token, if the element is inline or verbatim
    is_verbatim: bool = False  # Its element is copied without translation.
    previous_boundary_index: int = 0


class _Parser(html.parser.HTMLParser):
    """A tag is a boundary between passages, unless its element is inline, closed and contains none."""

    def __init__(self, source: str) -> None:
        super().__init__()
        self.tokens = [_Token(0, "text")]
        self._line_offsets = [0, *(match.end() for match in re.finditer("\n", source))]
        self._open_indices: list[int] = []
        self._open_tag_counts = collections.Counter[str]()
        self._last_boundary_index = 0
        self._last_tag_end = source.rfind(">")
        try:
            self.feed(source)
        except AssertionError:  # HTMLParser raises this for `<![unknown`.
            raise UserError(f"has a malformed declaration in line {self.getpos()[0]} of its HTML") from None
        if self.rawdata:  # Treat the unparsed tail as text. `close` would rescan it from each `<`.
            self.handle_data(self.rawdata)
        while self._open_indices:
            self._close_implicitly()

    def _check_tag_size(self, start: int) -> None:
        if _OVERSIZED_TAG.match(self.rawdata, start):
            raise UserError(f"has a tag with more than {MAX_ATTRIBUTES:,} attributes, or as much whitespace")

    def parse_starttag(self, i: int) -> int:
        if i > self._last_tag_end:
            return -1  # The tag is incomplete.
        self._check_tag_size(i)
        return super().parse_starttag(i)

    def parse_endtag(self, i: int) -> int:
        if i < self._last_tag_end:
            self._check_tag_size(i)
        return super().parse_endtag(i)

    def _add_token(self, token: _Token) -> None:
        line, column = self.getpos()
        token.start = self._line_offsets[line - 1] + column
        if token.role == "boundary":
            self._last_boundary_index = len(self.tokens)
        self.tokens.append(token)

    def _pop_element(self) -> tuple[int, _Token]:
        index = self._open_indices.pop()
        self._open_tag_counts[self.tokens[index].name] -= 1
        return index, self.tokens[index]

    def _close_implicitly(self) -> None:
        _, token = self._pop_element()
        token.role = "boundary"
        self._last_boundary_index = len(self.tokens)
        token.last_index = len(self.tokens) - 1 if token.is_verbatim else None

    def handle_data(self, data: str) -> None:
        if self.tokens[-1].role != "text":
            self._add_token(_Token(0, "text"))

    def handle_comment(self, data: str) -> None:
        self._add_token(_Token(0, "non_word"))

    def handle_decl(self, decl: str) -> None:
        self._add_token(_Token(0, "boundary"))

    handle_pi = unknown_decl = handle_decl  # type: ignore[assignment]

    def handle_startendtag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self._add_token(_Token(0, "non_word" if tag in _INLINE_TAGS else "boundary"))

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        while self._open_indices and tag in _IMPLICITLY_CLOSED_BY.get(
            self.tokens[self._open_indices[-1]].name, ()
        ):
            self._close_implicitly()
        if tag in _VOID_TAGS:
            self.handle_startendtag(tag, attrs)
            return
        attributes = {name: (value or "").lower().split() for name, value in attrs}
        is_verbatim = (
            tag in _VERBATIM_TAGS
            or attributes.get("translate") == ["no"]
            or "notranslate" in attributes.get("class", ())
        )
        self._open_indices.append(len(self.tokens))
        self._open_tag_counts[tag] += 1
        self._add_token(
            _Token(
                0,
                "opening" if tag in _INLINE_TAGS else "boundary",
                tag,
                None,
                is_verbatim,
                self._last_boundary_index,
            )
        )

    def handle_endtag(self, tag: str) -> None:
        if not self._open_tag_counts[tag]:
            self._add_token(_Token(0, "boundary"))
            return
        while self.tokens[self._open_indices[-1]].name != tag:
            self._close_implicitly()
        index, token = self._pop_element()
        if token.role == "opening" and token.is_verbatim:
            token.role = "non_word" if tag == "svg" else "word"
            self._last_boundary_index = token.previous_boundary_index
        elif token.role == "opening" and self._last_boundary_index > index:
            token.role = "boundary"
        elif token.role == "opening" and index == len(self.tokens) - 1:
            token.role = "non_word"  # an empty element, such as an icon or an anchor
            token.is_verbatim = True
        if token.role == "opening" or token.is_verbatim:
            token.last_index = len(self.tokens)
        self._add_token(_Token(0, "boundary" if token.role == "boundary" else "closing"))


def _split_fragments(source: str) -> Iterator[_Fragment]:
    """One fragment for each token, except that a verbatim element is a single fragment."""
    tokens = _Parser(source).tokens
    offsets = [*(token.start for token in tokens), len(source)]
    index = 0
    while index < len(tokens):
        token = tokens[index]
        next_index = (token.last_index if token.is_verbatim and token.last_index else index) + 1
        yield token.role, source[token.start : offsets[next_index]]
        index = next_index


def _has_letters(content: str) -> bool:
    return any(map(str.isalpha, html.unescape(content)))


def _is_menu(fragments: list[_Fragment]) -> bool:
    """Whether `fragments` are several links with no word outside them. Each is then a separate passage."""
    link_count = depth = 0
    link_depth = None
    for role, content in fragments:
        if role == "opening":
            if link_depth is None and _LINK.match(content):
                link_count += 1
                link_depth = depth
            depth += 1
        elif role == "closing":
            depth -= 1
            if depth == link_depth:
                link_depth = None
        elif role == "text" and link_depth is None and _has_letters(content):
            return False
    return link_count > 1


def _build_passage(fragments: list[_Fragment]) -> Passage:
    passage = Passage("")
    parts = []
    length = 0
    open_elements = [Element("", "", 0, children=passage.elements)]

    def allocate_sentinel(markup: str, sentinels: range) -> str:
        if len(passage.markup) == len(sentinels):
            raise UserError(f"has more than {len(sentinels):,} elements in one paragraph")
        code_point = sentinels[len(passage.markup)]
        passage.markup[code_point] = markup
        return chr(code_point)

    for (previous_role, previous_content), (role, content) in itertools.pairwise([("", ""), *fragments]):
        if role == "opening":
            if previous_role == "closing" and (_LINK.match(previous_content) or _LINK.match(content)):
                # If a link shared a word with the adjacent element, one of them would be empty in the output.
                parts.append(" ")
                length += 1
            open_elements[-1].children.append(element := Element(content, "", length))
            open_elements.append(element)
            if len(open_elements) > MAX_DEPTH + 1:
                raise UserError(f"has inline tags nested more than {MAX_DEPTH} deep")
        elif role == "closing":
            element = open_elements.pop()
            element.end_tag = content
            element.end = length
        else:
            if role == "text":
                text = remove_invisible(html.unescape(content))
                # Escape the text's private-use characters, which could collide with sentinels.
                parts.append(
                    _PRIVATE_USE.sub(lambda match: allocate_sentinel(match[0], NON_WORD_SENTINELS), text)
                )
            elif _WORD_BREAK.fullmatch(content):
                continue  # The source's word break positions do not apply to the translation.
            else:
                parts.append(
                    allocate_sentinel(content, WORD_SENTINELS if role == "word" else NON_WORD_SENTINELS)
                )
            length += len(parts[-1])
    passage.text = "".join(parts)
    return passage


def read_html(source: str) -> list[str | Passage]:
    """Split the HTML `source` into strings to copy verbatim and Passages to translate, in order."""
    if re.search(r"&#\d{100}", source):  # `html.unescape` raises ValueError on very long integers.
        raise UserError("has a character reference of 100 digits or more")
    parts: list[str | Passage] = []

    def add_parts(fragments: list[_Fragment], boundary_roles: tuple[str, ...]) -> None:
        for is_boundary, iterator in itertools.groupby(fragments, lambda item: item[0] in boundary_roles):
            group = list(iterator)
            if is_boundary or not any(role == "text" and _has_letters(content) for role, content in group):
                parts.append("".join(content for _, content in group))
            elif _is_menu(group):
                add_parts(group, ("opening", "closing"))
            else:
                parts.append(_build_passage(group))

    add_parts(list(_split_fragments(source)), ("boundary",))
    return parts
