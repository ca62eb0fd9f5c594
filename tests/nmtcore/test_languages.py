"""Canonicalisation and matching of language codes, and models with several source languages."""

import pytest

from nmtcore.errors import UserError
from nmtcore.inference.translator import Translator
from nmtcore.languages import Direction, match_languages
from nmtcore.model.tokenizer_training import train_tokenizer
from tests.support.copy_translator import create_copy_translator


@pytest.mark.parametrize(
    ("stored", "canonical"),
    [("zho", "zh"), ("cmn", "zh"), ("jpn", "ja"), ("DE", "de"), ("pt_BR", "pt-BR"), ("cmn_Hant", "zh-Hant")],
)
def test_model_language_codes_are_canonicalized(stored, canonical):
    assert create_copy_translator(direction=("eng", stored)).directions == (("en", canonical),)


@pytest.mark.parametrize(
    ("requested", "codes", "expected"),
    [
        ("zh-Hans", ["zh-CN", "zh-TW"], ["zh-CN"]),
        ("zh-TW", ["zh-Hans", "zh-Hant"], ["zh-Hant"]),
        ("zh", ["cmn_Hans", "cmn_Hant"], ["cmn_Hans"]),
        ("zh-Hant", ["zh-CN"], []),
        ("nb", ["no", "nn"], ["no"]),
        ("no", ["nb", "no"], ["no"]),
        ("he", ["iw"], ["iw"]),
        ("en", ["EN-us", "en-GB"], ["EN-us", "en-GB"]),
        ("en-US", ["English", "en-GB"], ["English"]),
        ("formal", ["Formal", "plain"], ["Formal"]),
    ],
)
def test_match_languages_matches_equivalent_codes(requested, codes, expected):
    assert match_languages(requested, codes) == expected


def test_target_in_another_script_is_rejected():
    with pytest.raises(UserError, match="into zh, not 'zh-TW'"):
        create_copy_translator(direction=("en", "zho")).translate(["A dog."], target_lang="zh-TW")


def test_for_target_finds_non_canonical_tag():
    tokenizer = train_tokenizer(["a dog"], 300, ["deu", "pt-br"])
    assert [tokenizer.for_target(code).tag_pieces for code in ("de", "pt-BR")] == [[">>deu<<"], [">>pt-br<<"]]


@pytest.mark.parametrize("group", ["mul", "und", "roa", "ROMANCE"])
def test_language_group_model_accepts_member_language(group):
    translator = create_copy_translator(direction=(group, "en"))
    assert translator.translate(["Un chien."], source_lang="fr")[0].text == "Un chien."


@pytest.fixture
def multi_source_translator():
    copy_translator = create_copy_translator()
    directions = Direction("en", "fr"), Direction("de", "fr")
    return Translator(
        copy_translator.engine,
        copy_translator.metadata.model_copy(update={"directions": directions}),
        copy_translator.tokenizer,
    )


@pytest.mark.parametrize(("source_lang", "sentence_count"), [("en", 2), ("deu", 1), (None, 1)])
def test_source_lang_selects_segmentation_rules(multi_source_translator, source_lang, sentence_count):
    (result,) = multi_source_translator.translate(
        ["Er kam am 3. Oktober."], source_lang=source_lang, align=True
    )
    assert len(result.alignment) == sentence_count


@pytest.mark.parametrize(
    ("source_lang", "expected"), [("en", ["chien", "Hund"]), ("de", ["dog", "chien"]), (None, ["chien"] * 2)]
)
def test_source_lang_selects_glossary_column(multi_source_translator, tmp_path, source_lang, expected):
    (path := tmp_path / "terms.csv").write_text("en,de,fr\ndog,Hund,chien\n")
    results = multi_source_translator.translate(["dog", "Hund"], source_lang=source_lang, glossary=path)
    assert [result.text for result in results] == expected


def test_unknown_source_lang_is_rejected(multi_source_translator):
    with pytest.raises(UserError, match="from en, de, not 'es'"):
        multi_source_translator.translate(["Un perro."], source_lang="es")
