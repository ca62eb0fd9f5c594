"""Routing by language code and detection, and glossaries by route. Reversed words show that a model ran."""

import pytest

from nmtcore.errors import UserError
from tests.support.copy_translator import create_copy_translator
from torchnmt.serve.app import create_app


def create_client(*directions, glossaries=(), reverse=True):
    translators = [
        create_copy_translator(reverse=reverse, direction=direction.split()) for direction in directions
    ]
    return create_app(translators, glossaries).test_client()


def post_translate(client, q, source="auto", target="de", **fields):
    return client.post("/translate", json={"q": q, "source": source, "target": target, **fields}).json


def filter_texts_with_terms(client, texts, source, target):
    """The `texts` that have a glossary term. The model copies any other text."""
    return [text for text in texts if post_translate(client, text, source, target)["translatedText"] != text]


@pytest.mark.parametrize(
    ("direction", "text"),
    [
        ("en de", "Meet Wolfgang Schneider in Gelsenkirchen"),
        ("en de", "Meet Wolfgang Schneider In Gelsenkirchen"),
        ("en de", "MEET WOLFGANG SCHNEIDER IN GELSENKIRCHEN"),
        ("en de", "meet wolfgang schneider in gelsenkirchen"),
        ("en de", "Jürgen Müller leaves Borussia Mönchengladbach"),
        ("en de", "Call Ursula von der Leyen"),
        ("de en", "TRIFF KEITH RICHARDS IN SOUTHAMPTON"),
        ("en fr", "Meet Geneviève Lefèvre at Château de Versailles"),
        ("en ru", "Meet Владимир Петров in Новосибирск"),
        ("en ar", "Meet محمد عبد الله الرشيد"),
    ],
)
def test_names_from_the_target_language_do_not_prevent_translation(direction, text):
    source, target = direction.split()
    client = create_client(direction)
    response = post_translate(client, text, target=target)
    assert response.pop("detectedLanguage")["language"] == source
    assert response == post_translate(client, text, source, target)


@pytest.mark.parametrize(
    ("target", "text"),
    [
        ("de", "Morgen fahren wir mit dem Zug nach Hamburg."),
        ("de", "MORGEN FAHREN WIR MIT DEM ZUG NACH HAMBURG."),
        ("de", "Guten Morgen"),
        ("nb", "Jeg vet ikke hvorfor hun kjøpte så mange bøker."),
        ("zh-Hant", "今天天氣很好，我們去公園吧。"),
    ],
)
def test_a_text_in_the_target_language_is_returned_with_a_warning(target, text):
    response = post_translate(create_client(f"en {target}"), [text, "the dog"], target=target)
    assert response["translatedText"] == [text, "dog the"]
    assert response["warnings"] == [["untranslated"], []]
    assert [detection["language"] for detection in response["detectedLanguage"]] == [target, "en"]


def test_names_do_not_determine_the_source_language():
    client = create_client("en es", "de es", "fr es")
    texts = ["We met Wolfgang Schneider in Gelsenkirchen", "Il visite Friedrichshafen avec Jürgen Schneider"]
    detections = post_translate(client, texts, target="es")["detectedLanguage"]
    assert [detection["language"] for detection in detections] == ["en", "fr"]
    assert client.post("/detect", json={"q": texts[0]}).json[0]["language"] == "en"


def test_language_detection_ignores_style_sheets():
    style = "/* the following rules should always show the heading with white background */ " * 5
    page = f"<style>{style}</style><p>Wir sehen heute einen Hund</p>"
    response = post_translate(create_client("de en"), page, target="en", format="html")
    assert response["detectedLanguage"]["language"] == "de"
    assert "Hund einen heute sehen" in response["translatedText"]


def test_languages_are_listed_canonically_and_requested_in_any_spelling():
    client = create_client("eng zho", "eng cmn_Hant", "DE pt_br", "nob deu")
    codes = [language["code"] for language in client.get("/languages").json]
    assert codes == ["en", "zh", "zh-Hant", "de", "pt-BR", "nb"]
    requests = [("en", code) for code in ("zh", "cmn", "zh-Hans", "zh-CN", "zh-TW", "zt")]
    for source, target in [*requests, ("deu", "pt-BR"), ("de", "pb"), ("no", "DE")]:
        assert post_translate(client, "the dog", source, target) == {"translatedText": "dog the"}
    assert "no model" in post_translate(create_client("en zh"), "the dog", "en", "zh-TW")["error"]


@pytest.mark.parametrize("group", ["mul", "und", "roa", "ROMANCE"])
def test_a_model_for_a_language_group_serves_sources_that_have_no_model(group):
    translators = [
        create_copy_translator(reverse=True, direction=(group, "en")),
        create_copy_translator(direction=("es", "en")),
    ]
    client = create_app(translators).test_client()
    outputs = [
        post_translate(client, "a b", source, "en").get("translatedText")
        for source in ("fr", "es", "en", "?")
    ]
    assert outputs == ["b a", "a b", "a b", None]
    response = post_translate(client, ["nous voulons un chien", "queremos un perro muy grande"], "auto", "en")
    assert response["translatedText"] == ["chien un voulons nous", "queremos un perro muy grande"]
    assert [detection["language"] for detection in response["detectedLanguage"]] == ["fr", "es"]
    assert 'source="fr"' not in client.get("/metrics").text


def test_a_source_is_not_guessed_among_several_language_groups():
    client = create_client("roa en", "gem en")
    assert "roa to en, gem to en" in post_translate(client, "a b", "fr", "en")["error"]
    assert "roa or gem" in post_translate(client, "a b", "auto", "en")["error"]
    assert post_translate(client, "a b", "gem", "en") == {"translatedText": "b a"}


def test_splitting_and_glossary_follow_the_requested_member_of_a_group(tmp_path):
    (path := tmp_path / "terms.csv").write_text("fr,de,en\nchat,Gift,cat\n")
    translator = create_copy_translator(direction=("mul", "en"))
    client = create_app([translator], [path]).test_client()
    texts = ["a chat", "a Gift"]
    assert [filter_texts_with_terms(client, texts, source, "en") for source in ("fr", "de", "it")] == [
        ["a chat"],
        ["a Gift"],
        [],
    ]
    post_translate(client, "Er kam am 3. Oktober an.", "de", "en")
    assert translator.engine.batches[-1] == ["Er kam am 3. Oktober an."]


@pytest.mark.parametrize(
    ("directions", "content", "failing_direction"),
    [
        (["en de", "en fr"], "en,de,fr\ndog,Hund,chien\ndog,Hund,toutou\n", "en to fr"),
        (["en de", "en fr"], f"en,de,fr\ndog,Hund,{'a' * 201}\n", "en to fr"),
        (["en de", "en fr"], "en,de,fr,French\ndog,Hund,chien,toutou\n", "en to fr"),
        (["mul en"], "en,de,fr\ndog,Hund,chien\nhound,Köter,chien\n", "fr to en"),
    ],
    ids=["conflict", "long term", "ambiguous column", "group member"],
)
def test_invalid_glossary_in_one_direction_fails_at_startup(tmp_path, directions, content, failing_direction):
    (path := tmp_path / "terms.csv").write_text(content)
    with pytest.raises(UserError, match=f"terms.csv for {failing_direction}"):
        create_client(*directions, glossaries=[path])


def test_a_glossary_may_lack_some_directions_but_not_all(tmp_path):
    (path := tmp_path / "terms.csv").write_text("en,de,fr\ndog,Hund,\n")
    client = create_client("en de", "en fr", "en es", glossaries=[path], reverse=False)
    assert [filter_texts_with_terms(client, ["a dog"], "en", target) for target in ("de", "fr", "es")] == [
        ["a dog"],
        [],
        [],
    ]
    with pytest.raises(UserError, match="terms.csv"):
        create_client("en fr", "en es", glossaries=[path])
