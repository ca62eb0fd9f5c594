import pytest

from nmtcore.errors import UserError
from nmtcore.languages import Direction
from nmtcore.readers import pairs
from nmtcore.text.glossary import Glossary

EN_DE = Direction("en", "de")
TERMS = {
    "Ice": "Eis",
    "ice cream": "Speiseeis",
    "IT": "EDV",
    "Apple": "Apple",
    "e-mail": "E-Mail",
    "東京": "Tokio",
}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("ICE, nice ice  cream and iced E-Mail", ["Eis", "Speiseeis", "E-Mail"]),
        ("It is an apple, and it is no IT by Apple.", ["EDV", "Apple"]),
        ("AN APPLE", ["Apple"]),
        ("私は東京に行く", ["Tokio"]),
    ],
)
def test_terms_match_whole_words_and_only_names_and_acronyms_are_case_sensitive(text, expected):
    assert [edit.text for edit in Glossary(TERMS.items()).find_terms(text)] == expected


@pytest.mark.parametrize("character", "\u00ad\u200b\u200d\u200e\u202a\u2060\u2067\ufeff")
def test_invisible_characters_are_ignored_in_terms_and_texts(character):
    text = f"{character}An ice{character} cre{character}am, ice{character}d"
    edits = Glossary(TERMS.items()).find_terms(text)
    assert [(text[start:end], target) for start, end, target in edits] == [
        (f"ice{character} cre{character}am", "Speiseeis")
    ]
    assert Glossary([(f"cre{character}am{character}", "Sahne")]).find_terms("cream") == [(0, 5, "Sahne")]


def test_a_term_may_start_with_a_hash_in_a_file_without_comments(tmp_path):
    (tmp_path / "terms.tsv").write_text("#tag\tSchlagwort\ndog\tHund\n")
    assert Glossary.read(tmp_path / "terms.tsv", EN_DE).find_terms("#tag") == [(0, 4, "Schlagwort")]


@pytest.mark.parametrize("requires_languages", [False, True])
@pytest.mark.parametrize(
    ("content", "is_missing"),
    [
        ("en,fr\ndog,chien\n", True),
        ("en,de,fr\ndog,,chien\n", True),
        ('{"en": "dog", "fr": "chien"}\n', True),
        ("en,de\ndog,Hund\ndog,Köter\n", False),
        ("en,de-AT,de-CH\ndog,Hund,Hund\n", False),
        ('en,de\n"dog,Hund\n', False),
    ],
)
def test_missing_language_error_is_not_raised_for_a_malformed_file(
    tmp_path, content, is_missing, requires_languages
):
    (tmp_path / "terms.txt").write_text(content, encoding="utf-8")
    with pytest.raises(UserError) as exception_info:
        Glossary.read(tmp_path / "terms.txt", EN_DE, requires_languages)
    assert isinstance(exception_info.value, pairs.MissingLanguageError) == is_missing


def test_one_glossary_overrides_another():
    merged = Glossary([("ice", "Glace")]).merge_over(Glossary(TERMS.items()))
    assert [edit.text for edit in merged.find_terms("Ice and ice cream")] == ["Glace", "Speiseeis"]


@pytest.mark.parametrize(
    "content",
    [
        "dog,Köter\nold cat,Mieze\n",
        "dog\tKöter\nold cat\tMieze\ndog\tKöter\nbird\t\n",
        '\ufeffOur terms\r\n\r\nGerman;English;Note\r\nKöter;dog;x\r\n"Mieze";"old cat";\r\n',
        "dog\tKöter\told, informal\nold cat\tMieze\n",
        "dog\tKöter\tinformal\nold cat\tMieze\tfor children\n",
        "noun\tdog\tKöter\nnoun\told cat\tMieze\n",
        "# Glossary in tab-separated format -*- coding: utf-8 -*-\ndog\tKöter\n#cat\tKatze\n# Cats\n"
        "old cat\tMieze\tinformal\n",
        "# Pets\ndog;Köter;informal\nold cat;Mieze\n",
        "dog,Köter\nold cat,Mieze,informal\n",
        "en\tde\ndog\tKöter\tinformal\nold cat\tMieze\n",
        "# Pets\n#\ten\tde\n1\tdog\tKöter\n2\told cat\tMieze\n",
        "dog\tKöter\nEnglish\tDeutsch\nold cat\tMieze\n",
        "Term,Translation\ndog,Köter\nold cat,Mieze\n",
        "Source term,Target term\ndog , Köter\nold cat,Mieze\n",
    ],
)
def test_common_file_layouts_are_read(tmp_path, content):
    (tmp_path / "terms.csv").write_bytes(content.encode())
    glossary = Glossary.read(tmp_path / "terms.csv", EN_DE)
    assert (len(glossary), [edit.text for edit in glossary.find_terms("dog, old cat")]) == (
        2,
        ["Köter", "Mieze"],
    )


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("dog,Köter\ndog,Hund\n", "translates 'dog' as both 'Köter' and 'Hund'"),
        ("en,fr\ndog,chien\n", "a header with one column named en and one de"),
        ("en,de\n", "no term"),
        ("dog,Köter\nyes, sir,jawohl\ncat,Mieze\n", "line 2: 3 cells"),
        (f"dog,{'a' * 201}\n", "longer than 200"),
    ],
)
def test_invalid_file_raises_user_error(tmp_path, content, expected_message):
    (tmp_path / "terms.csv").write_text(content, encoding="utf-8")
    with pytest.raises(UserError, match=expected_message):
        Glossary.read(tmp_path / "terms.csv", EN_DE)
