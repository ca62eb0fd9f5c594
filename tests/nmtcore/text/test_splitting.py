"""Sentence splitting and masking: the model's inputs, and the lossless round trip of a text."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nmtcore.text.splitting import MAX_TOKENS
from tests.support.builders import EOS_ID
from tests.support.copy_translator import create_copy_translator


def translate_with_copy_model(text, direction=("en", "de"), **options):
    """Return the copy model's sorted inputs and the translated text."""
    translator = create_copy_translator(direction=direction)
    (result,) = translator.translate([text], **options)
    return sorted(source for batch in translator.engine.batches for source in batch), result.text


def test_eight_sentences_are_translated_in_one_call_and_keep_their_spacing():
    sentences = [
        "One ran.",
        "Dr. Weber paid 3.50.",
        "Why?",
        "See index.HTML now!",
        "Five",
        "Six.",
        "Seven",
        "End.",
    ]
    text = "  {} {}  {}\t{}\r\n{}\n\n{} {}\u2028{} ".format(*sentences)
    assert translate_with_copy_model(text) == (sorted(sentences), text)


@pytest.mark.parametrize(
    "protected",
    [
        *[
            "%1$s",
            "%s",
            "%(name)d",
            "%.2f",
            "%@",
            "%1",
            "%USER_NAME%",
            "{{user.name}}",
            "{0}",
            "{}",
            "${price}",
            "$HOME",
        ],
        *[
            "{n, plural, one {# file} other {# files}}",
            "{% if a %}",
            "<br/>",
            '<a href="x">',
            "&nbsp;",
            "{n}px",
        ],
        *[
            "https://example.org/a.B?c=1&d=%20#e",
            "https://example.org/Dog_(animal)",
            "www.example.org",
            "a.b+c@example.co.uk",
        ],
        *["😀", "👩‍👩‍👧", "10²", "H₂O", "می\u200cخواهم", "Łukasz", "東京"],
    ],
)
def test_protected_spans_are_masked_and_restored(protected):
    text = f"The dog ({protected}) sees {protected}, and {protected}."
    assert translate_with_copy_model(text) == (["The dog (X1) sees X2, and X3."], text)


@pytest.mark.parametrize(
    "text", ["It is 50% sure, and 100%effective.", "If a < b and c > d, pay $5.", "Ask @ noon"]
)
def test_ordinary_text_is_not_masked(text):
    assert translate_with_copy_model(text) == ([text], text)


@pytest.mark.parametrize(
    ("text", "expected_inputs", "expected_output"),
    [
        ("• The dog 😀", ["The dog"], None),
        ("The X1 sees {a}", ["The X1 sees X2"], None),
        ("{a} 12 … https://example.org", [], None),
        ("WHERE IS {dog}, THE MAN?", ["Where is X1, the man?"], None),
        ("EU", ["EU"], None),
        ("The dog’s fri\xadend", ["The dog's friend"], "The dog's friend"),
        ("Ma\u0308dchen", ["Mädchen"], "Mädchen"),
        ("Hello{name}", ["Hello X1"], None),
        ("It is <b>not</b> here", ["It is X1 not X2 here"], None),
        ("Ask john.o'neil@example.org for item1%s", ["Ask X1 for item1 X2"], None),
    ],
)
def test_model_input_is_masked_and_normalized(text, expected_inputs, expected_output):
    assert translate_with_copy_model(text) == (expected_inputs, expected_output or text)


@pytest.mark.parametrize("template", ["the dog {} sees ", "dog{}", "{{{}}} dog, "])
def test_long_sentence_is_split_within_max_tokens(template):
    text = "".join(map(template.format, range(700)))
    model_inputs, output = translate_with_copy_model(text)
    assert output == text
    assert max(map(len, create_copy_translator().tokenizer.encode_source(model_inputs))) <= MAX_TOKENS


@pytest.mark.parametrize(
    ("language", "sentences"),
    [
        ("fr", ["M. Dupont est arrivé avec le Dr. Martin.", "Mme. Roux, c.-à-d. sa mère, est là."]),
        ("fr", ["J.-P. Sartre habite à St. Louis.", "Il a 18.", "Voilà."]),
        ("de", ["Er lebte im 18. Jahrhundert.", "Sie feiert ihren 43. Geburtstag.", "Es war 1990.", "Gut."]),
        ("deu", ["Er kam am 3. Oktober.", "Ludwig XIV. König von Frankreich."]),
        ("de", ["1.", "Öffnen Sie die Tür."]),
        ("pl", ["W 18. wieku był tu.", "Tak."]),
        ("nb", ["Den 17. mai kom han.", "Ja."]),
        ("nl", ["Dhr. Jansen en mevr. De Vries.", "Ja."]),
        ("en", ['"Is it so?" asks the man.', "So am I.", "He is at Ft. Meade."]),
    ],
)
def test_abbreviations_and_ordinals_are_not_sentence_boundaries(language, sentences):
    (result,) = create_copy_translator(direction=(language, "xx")).translate(
        [" ".join(sentences)], align=True
    )
    actual = ["".join(alignment.source_words) for alignment in result.alignment]
    assert actual == [sentence.replace(" ", "") for sentence in sentences]


@pytest.mark.parametrize(
    ("invisible", "format"),
    [
        *(
            (invisible, format)
            for invisible in "\xad\u200b\u200e\u2060\u202a\u2068\ufeff"
            for format in ("text", "html")
        ),
        *(
            (invisible, format)
            for invisible in ("&shy;", "&#173;", "<wbr>", "<WBR/>")
            for format in ("text", "html")
        ),
        ("&lrm;", "html"),
        ("&zwnj;", "html"),
        ("\u200c", "text"),
        ("\u200d", "text"),
    ],
    ids=ascii,
)
def test_invisible_characters_are_removed_from_model_input(invisible, format):
    text = "The fri·end sees the tea·cher.".replace("·", invisible)
    expected = "The friend sees the teacher."
    assert translate_with_copy_model(text, format=format) == ([expected], expected)


def test_a_long_text_that_is_only_copied_is_aligned_as_one_word():
    (result,) = create_copy_translator().translate(
        [text := "https://example.org/" + "a/" * 20_000], align=True
    )
    assert result.alignment == (([text], [text], [[1.0]]),)


def test_markers_do_not_collide_with_glossary_terms():
    model_inputs, _ = translate_with_copy_model("The car sees {a}", glossary={"car": "BMW X1"})
    assert "The car sees X2" in model_inputs


def test_empty_model_output_falls_back_to_the_source():
    translator = create_copy_translator()
    translator.engine.search = lambda source, *_: (
        np.full((len(source), 1, 1), EOS_ID),
        np.zeros((len(source), 1)),
    )
    assert translator.translate(["A dog. A cat."])[0].text == "A dog. A cat."


def test_raw_format_is_not_split_or_masked():
    text = "A dog. A {cat} 😀"
    assert translate_with_copy_model(text, format="raw") == ([text], text)


TEXT_FRAGMENTS = [
    "The dog",
    "sees",
    " ",
    " ",
    ". ",
    "!",
    "\n",
    "\t",
    "{a}",
    "%s",
    "X1",
    "7",
    "😀",
    "é",
    "東",
    "。",
    "DOG ",
    "<",
    "{",
    "ی\u200cخ",
    "a@b.cd",
    "http://",
]


@settings(max_examples=200)
@given(st.lists(st.sampled_from(TEXT_FRAGMENTS), max_size=30).map("".join))
def test_copy_model_round_trips_every_character_in_order(text):
    (result,) = create_copy_translator().translate([text], align=True)
    assert result.text.replace(" ", "") == (text.replace(" ", "") if text.strip() else "")
    for side in ("source_words", "target_words"):
        words = [word for alignment in result.alignment for word in getattr(alignment, side)]
        assert "".join("".join(words).split()) == "".join(text.split())


def test_alignment_words_are_unmasked_and_keep_their_case():
    (result,) = create_copy_translator(reverse=True).translate(["DOGS SEE {a b}\nA cow"], align=True)
    first, second = result.alignment
    assert (first.source_words, first.target_words) == (["DOGS", "SEE", "{a b}"], ["{a b}", "SEE", "DOGS"])
    assert (first.links, second.links) == ([2, 1, 0], [1, 0])
