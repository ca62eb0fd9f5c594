"""Paragraphs, placeholders, markup and glossaries with a model whose training data had none of them."""

import pytest

import jaxnmt
import torchnmt
from jaxnmt.data.demo_grammar import generate_demo_splits

ENGLISH, GERMAN = "The dog sees the cat.", "Der Hund sieht die Katze."


@pytest.fixture(scope="module")
def translator(demo_export):
    return torchnmt.load(demo_export)


def get_texts(results):
    return [result.text for result in results]


def test_paragraph_keeps_whitespace_uppercase_and_emoji(translator):
    assert get_texts(translator.translate([f"{ENGLISH}  {ENGLISH.upper()}\n😀 {ENGLISH}"])) == [
        f"{GERMAN}  {GERMAN.upper()}\n😀 {GERMAN}"
    ]


@pytest.mark.parametrize("options", [{}, {"beam": 1}, {"n_best": 3}, {"temperature": 1.0}], ids=str)
def test_each_placeholder_occurs_once_in_the_output(translator, options):
    placeholders = ["%1$s", "{{user.name}}", "https://example.org/a?b=c", "10²"]
    sources = [
        source.replace(" ", f" {placeholder} ", 1) + " {0}"
        for placeholder in placeholders
        for source, _ in generate_demo_splits()["test"][:4]
    ]
    for index, result in enumerate(translator.translate(sources, **options)):
        for translation in (result, *result.alternatives):
            assert (translation.text.count(placeholders[index // 4]), translation.text.count("{0}")) == (1, 1)


def test_both_twins_enforce_glossary_terms(translator, demo_model):
    sources, glossary = [ENGLISH, "The old man hears a cow."], {"dog": "Lehrer", "cow": "Maus"}
    actual = get_texts(translator.translate(sources, glossary=glossary))
    assert actual == ["Der Lehrer sieht die Katze.", "Der alte Mann hört eine Maus."]
    assert get_texts(jaxnmt.load(demo_model).translate(sources, glossary=glossary)) == actual


def test_glossary_has_no_effect_if_the_output_already_has_the_term(translator):
    assert translator.translate([ENGLISH], glossary={"dog": "Hund", "cow": "Rind"}) == translator.translate(
        [ENGLISH]
    )


def test_long_term_is_enforced_as_a_whole_text_and_inside_a_sentence(translator):
    long_term = "Ж" * 30
    term_only, sentence = get_texts(translator.translate(["Dog", ENGLISH], glossary={"dog": long_term}))
    assert (term_only, sentence.count(long_term)) == (long_term, 1)


def test_translate_command_accepts_html_and_a_glossary(command, demo_export, tmp_path):
    (glossary_path := tmp_path / "terms.tsv").write_text("en\tde\ncat\tKuh\n")
    arguments = "torchnmt", "translate", demo_export, "--format", "html", "--glossary", glossary_path
    result = command(*arguments, stdin=f"<p><b>{ENGLISH}</b>&#10;{ENGLISH}</p>\n".encode()).assert_success()
    assert result.out == "<p><b>Der Hund sieht die Kuh.</b> Der Hund sieht die Kuh.</p>\n"
    command(*arguments, "--output", glossary_path).assert_usage_error("is the glossary file")
