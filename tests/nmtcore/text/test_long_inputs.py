"""Long or repetitive input, for which the text pipeline bounds the size of each native call."""

import itertools
import random

import pytest
import sentencex

from nmtcore.errors import UserError
from nmtcore.text import boundaries
from nmtcore.text.glossary import Glossary
from nmtcore.text.html_reading import MAX_ATTRIBUTES, read_html
from tests.support.copy_translator import create_copy_translator


def test_windows_find_the_boundaries_of_the_whole_line():
    sentences = [
        'He said: "Stop. Go home." ',
        "Dr. Weber paid 3.50 (no more. Or less). ",
        "Why? ",
        "“A. Be.” ",
    ]
    line = "".join(random.Random(0).choices(sentences, k=2000))
    expected = [sentence["end_index"] for sentence in sentencex.get_sentence_boundaries("en", line)]
    assert list(boundaries._propose_boundaries(line, "en")) == expected


@pytest.mark.parametrize("alphabet", [".,!?\"'“”«»()。 ", "«", "a"])
def test_sentencex_gets_bounded_windows_of_linear_total_size(monkeypatch, alphabet):
    windows, get_boundaries = [], sentencex.get_sentence_boundaries

    def record_window(language, window):
        windows.append(window)
        return get_boundaries(language, window)

    monkeypatch.setattr(sentencex, "get_sentence_boundaries", record_window)
    line = "".join(random.Random(0).choices(alphabet, k=20_000))
    boundaries.find_boundaries(line, ["en"])
    assert sum(map(len, windows)) <= 5 * len(line)
    for window in windows:
        assert len(window) <= boundaries.MAX_WINDOW_CHARACTERS
        assert len(window.replace(" ", "").replace("a", "")) <= boundaries.MAX_WINDOW_PUNCTUATION


@pytest.mark.parametrize(
    "text", ["a 😀 " * 300 + "b", "a b" + "\u0301\u0323" * 500 + " c"], ids=["emoji", "combining marks"]
)
def test_repetitive_text_round_trips(text):
    assert create_copy_translator().translate([text], glossary={"dog": "Hund"})[0].text == text


def test_every_term_of_a_dense_sentence_is_translated():
    (result,) = create_copy_translator().translate([" ".join(["dog"] * 500)], glossary={"dog": "ж"})
    assert result.text.split() == ["ж"] * 500


def test_the_case_insensitive_spelling_is_found_among_many():
    spellings = ["".join(letters) for letters in itertools.product("dD", "oO", "G")]
    glossary = Glossary([*((spelling, "Akronym") for spelling in spellings), ("dog", "Hund")])
    assert [term.text for term in glossary.find_terms("Dog, Dog and doG")] == ["Hund", "Hund", "Akronym"]


@pytest.mark.parametrize("tag", ["<a", "</a"])
def test_a_tag_has_a_limited_number_of_attributes(tag):
    assert read_html(tag + ' b="c > d"' * MAX_ATTRIBUTES + ">Text")
    assert read_html(tag + " b" * 2 * MAX_ATTRIBUTES)  # Without `>`, it is text.
    with pytest.raises(UserError, match="more than 1,000 attributes"):
        read_html(tag + " b=c" * (MAX_ATTRIBUTES + 1) + ">Text")
