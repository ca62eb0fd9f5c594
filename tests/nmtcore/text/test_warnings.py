"""The warning codes of a translation, and whole-word matching of glossary terms."""

import numpy as np
import pytest

from nmtcore.inference.engine import pad_sequences
from tests.support.builders import PAD_ID
from tests.support.copy_translator import create_copy_translator


def create_scripted_translator(generate_output, target="de"):
    """A model whose output is `generate_output(source text)`, whatever terms the search requires."""
    translator = create_copy_translator(direction=("en", target))
    tokenizer = translator.tokenizer

    def search(source, options, terms=None):
        texts = [generate_output(tokenizer.decode(row.tolist())) for row in source]
        return pad_sequences(tokenizer.encode_target(texts), PAD_ID)[:, None], np.full((len(source), 1), -1.0)

    translator.engine.search = search
    return translator


@pytest.mark.parametrize(
    ("text", "output", "expected"),
    [
        ("The dog sees the cat.", "Der Hund sieht die Katze.", []),
        ("The dog sees the cat.", "The dog sees the cat.", ["untranslated"]),
        ("The dog sees the cat.", "", ["untranslated"]),
        ("Bob Dylan", "Bob Dylan", []),
        ("12 https://example.org", "", []),
        ("東京の犬", "", ["untranslated"]),
        ("Привет!", "", ["untranslated"]),
        ("H₂O 😀", "", []),
        ("The żółty dog.", "Der X1 Hund.", ["untranslated"]),
        ("Łukasz sees {a} 😀 H₂O.", "X1 sieht X2 X3 X4.", []),
    ],
)
def test_text_left_in_the_source_language_is_reported(text, output, expected):
    assert create_scripted_translator(lambda _: output).translate([text])[0].warnings == expected


def test_term_missing_after_all_searches_is_reported():
    (result,) = create_scripted_translator(lambda _: "Ein Hund.").translate(
        ["A bike."], glossary={"bike": "Rad"}
    )
    assert result.warnings == ["missing_term"]


@pytest.mark.parametrize(
    ("target", "term", "word", "is_present"),
    [
        ("de", "Rad", "Radio", False),
        ("de", "Rad", "Radar", False),
        ("de", "Rad", "Konrad-Radio", False),
        ("de", "Rad", "Rades", True),
        ("de", "Rad", "E-Rad", True),
        ("fr", "car", "carte", False),
        ("fr", "vélo", "vélos", True),
        ("xx", "Rad", "Radio", False),
        ("ko", "자전거", "자전거를", True),
        ("zh", "自行车", "的自行车很", True),
    ],
)
def test_a_term_is_a_whole_word_or_an_inflection_of_one(target, term, word, is_present):
    def generate_output(source):
        return "a X1 b" if "X1" in source else f"a {word} b"

    (result,) = create_scripted_translator(generate_output, target).translate(
        ["My bike."], glossary={"bike": term}
    )
    assert (result.text, result.warnings) == (f"a {word if is_present else term} b", [])


@pytest.mark.parametrize(
    ("text", "glossary", "expected"),
    [
        ("My {bike}.", None, "Mein {bike}."),
        ("My bike.", {"bike": "Rad"}, "Mein Rad."),
    ],
)
def test_digits_appended_to_a_marker_do_not_reach_the_output(text, glossary, expected):
    translator = create_scripted_translator(lambda source: "Mein X11." if "X1" in source else "Mein Radio.")
    (result,) = translator.translate([text], glossary=glossary)
    assert (result.text, result.warnings) == (expected, [])
