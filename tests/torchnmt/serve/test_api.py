import socket

import pytest
from prometheus_client.parser import text_string_to_metric_families

import torchnmt
from nmtcore.errors import UserError
from tests.support.copy_translator import create_copy_translator
from torchnmt.serve.app import create_app
from torchnmt.serve.keys import API_KEYS_VARIABLE, read_keys
from torchnmt.serve.schema import MAX_CHARACTERS, MAX_REQUEST_BYTES, MAX_TEXTS

ENGLISH, GERMAN = "The dog sees the cat.", "Der Hund sieht die Katze."


@pytest.fixture(scope="module")
def translator(demo_export):
    return torchnmt.load(demo_export)


@pytest.fixture
def client(translator):
    return create_app([translator]).test_client()


def test_response_is_a_list_only_if_q_is_a_list(client):
    assert client.post("/translate", json={"q": ENGLISH, "source": "EN", "target": "de"}).json == {
        "translatedText": GERMAN
    }
    assert client.post("/translate", json={"q": [ENGLISH, ""]}).json == {"translatedText": [GERMAN, ""]}
    assert client.post("/translate", data={"q": ENGLISH, "format": "text"}).json == {"translatedText": GERMAN}
    assert client.post("/translate", data={"q": [ENGLISH, ENGLISH]}).json == {
        "translatedText": [GERMAN, GERMAN]
    }


def test_truncated_translation_is_flagged(translator):
    client = create_app([translator], max_length_ratio=0, max_length_extra=2).test_client()
    response = client.post("/translate", json={"q": ENGLISH})
    assert response.json == {"translatedText": "Der Hund", "truncated": True, "warnings": ["truncated"]}
    responses = client.post("/translate", json={"q": ["", ENGLISH]}).json
    assert (responses["truncated"], responses["warnings"]) == ([False, True], [[], ["truncated"]])


@pytest.mark.parametrize(
    ("body", "expected_message"),
    [
        ({"json": {}}, "q: Field required"),
        ({"json": {"q": None}}, "string"),
        ({"json": {"q": [1]}}, "string"),
        ({"json": {"q": ENGLISH, "target": 3}}, "target"),
        ({"json": {"q": ENGLISH, "target": "fr"}}, "available directions: en to de"),
        ({"json": {"q": ["a"] * (MAX_TEXTS + 1)}}, "at most 2000"),
        ({"json": {"q": "dog " * 6000, "format": "raw"}}, "6,001 tokens"),
        ({"json": {"q": "a" * (MAX_CHARACTERS + 1)}}, "the limit is 200,000"),
        ({"json": {"q": ENGLISH, "alternatives": None}}, "alternatives"),
        ({"json": {"q": ENGLISH, "alternatives": True}}, "alternatives"),
        ({"json": {"q": ENGLISH, "alternatives": "many"}}, "alternatives"),
        ({"json": {"q": ENGLISH, "alternatives": [2]}}, "alternatives"),
        ({"json": {"q": ENGLISH, "temperature": "nan"}}, "temperature"),
        ({"json": {"q": ENGLISH, "beam": True}}, "beam"),
        ({"json": {"q": ENGLISH, "beam": 4, "temperature": 1}}, "has no beam"),
        ({"json": {"q": ENGLISH, "format": "pdf"}}, "format"),
        ({"json": {"q": ENGLISH, "beam": 17}}, "beam"),
        ({"json": {"q": ENGLISH, "top_k": 3}}, "give a temperature"),
        ({"json": {"q": ENGLISH, "glossary": ["dog"]}}, "glossary"),
        ({"data": {"q": ENGLISH, "glossary": "dog"}}, "glossary must be a JSON object"),
        ({"data": {"q": ENGLISH, "target": ["de", "fr"]}}, "target"),
        ({"json": ["q"]}, "JSON object"),
        ({"data": '{"q": "\\ud800"}'}, "JSON object"),
        ({"data": "[" * 100_000}, "JSON object"),
        ({"data": '{"q": "a"}', "content_type": "application/x-www-form-urlencoded"}, "Content-Type"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_request_returns_400_with_a_message(client, body, expected_message):
    response = client.post("/translate", **body)
    assert response.status_code == 400
    assert expected_message in response.json["error"]


def test_http_errors_have_json_bodies(client):
    responses = [
        client.post("/translate", json={"q": "a" * MAX_REQUEST_BYTES}),
        client.get("/translate"),
        client.get("/x"),
    ]
    assert [(response.status_code, list(response.json)) for response in responses] == [
        (status, ["error"]) for status in (413, 405, 404)
    ]


def test_response_has_requested_alternatives_scores_and_alignment(client, translator):
    response = client.post(
        "/translate", json={"q": ENGLISH, "alternatives": 2, "scores": True, "alignment": True}
    ).json
    (expected,) = translator.translate([ENGLISH], n_best=3)
    assert (response["translatedText"], response["score"]) == (GERMAN, pytest.approx(expected.score))
    assert response["alternatives"] == [alternative.text for alternative in expected.alternatives]
    assert response["alternativeScores"] == pytest.approx(
        [alternative.score for alternative in expected.alternatives]
    )
    (alignment,) = response["alignment"]
    assert (alignment["source"][1], alignment["target"][1], len(alignment["links"])) == ("dog", "Hund", 6)
    assert list(map(sum, alignment["weights"])) == pytest.approx([1] * 6, abs=0.01)
    list_response = client.post(
        "/translate", data={"q": [ENGLISH, ""], "alternatives": "2", "beam": "1"}
    ).json
    assert list(map(len, list_response["alternatives"])) == [2, 0]


def test_request_glossary_overrides_server_glossary_for_one_request(translator, tmp_path):
    (tmp_path / "terms.csv").write_text("en,de\ndog,Lehrer\ncat,Kuh\n")
    client = create_app(
        [translator, create_copy_translator(direction=("en", "fr"))], [tmp_path / "terms.csv"]
    ).test_client()
    requests = [{"target": "de", "glossary": '{"cat": "Maus"}'}, {"target": "de"}, {"target": "fr"}]
    actual = [
        client.post("/translate", data={"q": ENGLISH, **fields}).json["translatedText"] for fields in requests
    ]
    assert actual == ["Der Lehrer sieht die Maus.", "Der Lehrer sieht die Kuh.", ENGLISH]


def test_models_are_routed_by_language_pair_and_by_detection(translator):
    models = [
        translator,
        create_copy_translator(direction=("en", "fr")),
        create_copy_translator(reverse=True, direction=("fr", "de")),
    ]
    client = create_app(models).test_client()

    def post_translate(q, source, target):
        return client.post("/translate", json={"q": q, "source": source, "target": target}).json

    actual = [post_translate(ENGLISH, "en-GB", target)["translatedText"] for target in ("DE", "fr", "en")]
    assert actual == [GERMAN, ENGLISH, ENGLISH]
    assert "more than one model" in post_translate(ENGLISH, "en", "auto")["error"]
    german = "Heute hilft die alte Frau einem kleinen Kind, weil die Mädchen eine Kuh hören."
    response = post_translate([ENGLISH, "nous voulons un chien", german], "auto", "de")
    assert response["translatedText"] == [GERMAN, "chien un voulons nous", german]
    assert [detection["language"] for detection in response["detectedLanguage"]] == ["en", "fr", "de"]
    with pytest.raises(UserError, match="two of the models"):
        create_app([translator, translator])


def test_a_language_that_cannot_be_detected_is_still_translated():
    client = create_app([create_copy_translator(reverse=True, direction=("bem", "en"))]).test_client()
    assert client.post("/translate", json={"q": "a b", "source": "auto"}).json["translatedText"] == "b a"


def test_translate_detect_and_metrics_require_an_api_key(translator, monkeypatch):
    monkeypatch.setenv(API_KEYS_VARIABLE, "one,two")
    client = create_app([translator]).test_client()
    for path in ("/translate", "/detect"):
        statuses = [
            client.post(path, json={"q": ENGLISH, "api_key": key}).status_code
            for key in ("two", "tw", "", None, 2, "é")
        ]
        assert statuses == [200, 403, 403, 403, 403, 403]
    assert [client.get(path).status_code for path in ("/metrics", "/health", "/languages", "/")] == [
        403,
        200,
        200,
        200,
    ]
    assert client.get("/metrics", headers={"Authorization": "Bearer one"}).status_code == 200


def test_read_keys_parses_a_file_and_rejects_empty_or_malformed_sources(tmp_path, monkeypatch):
    (path := tmp_path / "keys").write_bytes(b"\xef\xbb\xbf# our keys\r\none \r\n\r\ntwo\r\n")
    assert read_keys(path) == ["one", "two"]
    for content, expected_message in (("\n", "contains no API key"), ("Our keys\none\n", "has a space")):
        path.write_text(content)
        with pytest.raises(UserError, match=expected_message):
            read_keys(path)
    monkeypatch.setenv(API_KEYS_VARIABLE, "")
    with pytest.raises(UserError, match=API_KEYS_VARIABLE):
        read_keys()


def test_metric_labels_contain_no_client_input(client):
    client.post("/translate", json={"q": ENGLISH})
    client.get("/secret")
    families = text_string_to_metric_families(client.get("/metrics").text)
    values = {
        (sample.name, *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }
    assert (
        values["torchnmt_request_seconds_count", "/translate", "200"]
        == values["torchnmt_request_seconds_count", "other", "404"]
        == 1
    )
    assert values["torchnmt_characters_total", "en", "de"] == len(ENGLISH)


def test_cors_allows_only_configured_origins(client, translator):
    cors_client = create_app([translator], origins=["https://a.example"]).test_client()
    responses = [
        test_client.options("/translate", headers={"Origin": f"https://{site}.example"})
        for test_client, site in ((cors_client, "a"), (cors_client, "b"), (client, "a"))
    ]
    assert [response.access_control_allow_origin for response in responses] == [
        "https://a.example",
        None,
        None,
    ]


def test_port_in_use_is_a_usage_error(command, demo_export):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command("torchnmt", "serve", demo_export, "--port", listener.getsockname()[1]).assert_usage_error(
            "cannot listen"
        )
