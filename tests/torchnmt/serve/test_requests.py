"""Request fields: search options that override the server's flags, and LibreTranslate 1.11 compatibility."""

import pytest

from nmtcore.inference.search_options import SearchOptions
from tests.support.copy_translator import create_copy_translator
from torchnmt.serve.app import create_app
from torchnmt.serve.schema import MAX_CHARACTERS

ENGLISH, GERMAN = "The dog sees the cat.", "Der Hund sieht die Katze."
SAMPLING = {"temperature": 0.5, "top_k": 5, "top_p": 0.9}


def record_search_options(fields, **flags):
    """The options passed to the engine. Like `serve`, this passes every flag, defaults included."""
    translator, calls = create_copy_translator(), []
    search = translator.engine.search

    def record_search(source, options, terms=None):
        calls.append(options)
        return search(source, options, terms)

    translator.engine.search = record_search
    client = create_app([translator], **SearchOptions(**flags).model_dump(exclude={"n_best"})).test_client()
    response = client.post("/translate", json={"q": ENGLISH, **fields})
    assert response.status_code == 200, response.json
    return calls[0]


@pytest.mark.parametrize(
    ("flags", "fields", "expected"),
    [
        ({"beam": 4}, {"temperature": 0.7}, {"temperature": 0.7}),
        ({"beam": 4, "prune": 1, "stop": "exact"}, SAMPLING, SAMPLING),
        (SAMPLING, {"beam": 4}, {"beam": 4}),
        (SAMPLING, {"beam": 1}, {"beam": 1}),
        (SAMPLING, {"prune": 2}, {"prune": 2}),
        (SAMPLING, {"stop": "exact"}, {"stop": "exact"}),
        (SAMPLING, {"temperature": 0}, {}),
        (SAMPLING, {"top_k": 2}, SAMPLING | {"top_k": 2}),
        (SAMPLING, {"beam": None}, SAMPLING),
        ({"beam": 2, "prune": 1}, {"alternatives": 3}, {"beam": 4, "n_best": 4}),
        ({"prune": 1}, {"stop": "exact"}, {"stop": "exact"}),
        ({"prune": 1, "length_penalty": 2}, {"beam": 8}, {"beam": 8, "prune": 1, "length_penalty": 2}),
    ],
    ids=str,
)
def test_a_request_overrides_only_the_flags_that_conflict_with_it(flags, fields, expected):
    assert record_search_options(fields, **flags).model_dump() == SearchOptions(**expected).model_dump()


def test_numbers_and_booleans_may_be_strings():
    options = record_search_options({"alternatives": "3", "length_penalty": "0.5", "shortlist": "false"})
    assert (options.n_best, options.length_penalty, options.shortlist) == (4, 0.5, False)


@pytest.fixture(scope="module")
def client():
    return create_app([create_copy_translator()]).test_client()


@pytest.mark.parametrize("name", ["format", "glossary", "api_key", "scores", "temperature", "beam"])
def test_a_null_or_empty_optional_field_is_unset(client, name):
    bodies = [
        {"json": {"q": "a b", name: None}},
        *({body_type: {"q": "a b", name: ""}} for body_type in ("json", "data")),
    ]
    assert [client.post("/translate", **body).json for body in bodies] == [{"translatedText": "a b"}] * 3


def test_a_glossary_may_be_a_json_string_in_a_json_body(client):
    response = client.post("/translate", json={"q": "a dog", "glossary": '{"dog": "Hund"}'})
    assert response.json == {"translatedText": "a Hund"}


def test_a_list_is_detected_as_one_ranking_of_its_languages(client):
    ranking = client.post("/detect", json={"q": [ENGLISH, GERMAN, GERMAN]}).json
    assert ranking == [client.post("/detect", json={"q": text}).json[0] for text in (GERMAN, ENGLISH)]
    assert [detection["language"] for detection in ranking] == ["de", "en"]
    for q in ([], [1], ["a" * MAX_CHARACTERS, "a"]):
        assert client.post("/detect", json={"q": q}).status_code == 400


@pytest.mark.parametrize("api_keys", [[], ["k3y"]])
def test_graphical_clients_read_the_settings_and_the_spec_without_a_key(api_keys):
    client = create_app([create_copy_translator()], api_keys=api_keys).test_client()
    assert client.get("/frontend/settings").json == {
        "charLimit": MAX_CHARACTERS,
        "frontendTimeout": 500,
        "apiKeys": bool(api_keys),
        "keyRequired": bool(api_keys),
        "suggestions": False,
        "filesTranslation": False,
        "supportedFilesFormat": [],
        "language": {
            "source": {"code": "auto", "name": "Auto Detect"},
            "target": {"code": "de", "name": "German"},
        },
    }
    spec = client.get("/spec").json
    assert spec["info"]["title"] == "LibreTranslate"
    assert spec["paths"] == client.get("/openapi.json").json["paths"]


@pytest.mark.parametrize("path", ["/suggest", "/translate_file"])
def test_a_feature_that_is_not_offered_is_reported_as_disabled(client, path):
    response = client.post(path, data={"q": "a"})
    assert (response.status_code, "disabled" in response.json["error"]) == (403, True)


def test_the_key_may_be_in_the_query_string():
    client = create_app([create_copy_translator()], api_keys=["k3y"]).test_client()
    for body_type in ("json", "data"):
        assert client.post("/translate?api_key=k3y", **{body_type: {"q": "a"}}).status_code == 200
    assert client.post("/detect?api_key=wrong", json={"q": "a"}).json == {"error": "Invalid API key"}
