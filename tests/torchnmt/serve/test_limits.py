"""The limits on a request's memory and reply."""

import dataclasses

import pytest

from tests.support.copy_translator import create_copy_translator
from torchnmt.serve import schema, service
from torchnmt.serve.app import create_app

ENGLISH, LONG_TERM = "The dog sees the cat.", "x" * 200
LONG_SENTENCE = "the dog sees the cat and " * 15 + "runs.\n"


def post_translation(**fields):
    """The response, and the batches that reached the model."""
    translator = create_copy_translator()
    response = create_app([translator]).test_client().post("/translate", json=fields)
    return response, translator.engine.batches


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"q": "dog\n" * 50_000, "alternatives": 15}, "100,000 output sentences"),
        ({"q": "dog\n" * 50_000, "glossary": {"dog": LONG_TERM}, "alternatives": 15}, "glossary terms"),
        ({"q": "a dog\n" * 2000, "glossary": {"dog": "ж" * 200}, "alternatives": 15}, "glossary terms"),
        ({"q": "a dog\n" * 2000, "glossary": {"dog": "Hund " * 35}, "alternatives": 15}, "glossary terms"),
        ({"q": ["犬" * 100] * 500, "format": "raw", "alternatives": 15}, "2,000,000 output tokens"),
        ({"q": ["犬" * 80] * 50, "format": "raw", "alignment": True}, "2,000,000 alignment weights"),
        ({"q": f"<p><b>A</b> {LONG_SENTENCE}" * 200, "format": "html", "alternatives": 15}, "HTML tags"),
        ({"q": "犬" * 500, "format": "raw", "alignment": True}, "the limit is 256"),
    ],
)
def test_a_request_over_a_limit_is_rejected_before_the_model_runs(fields, cause):
    response, batches = post_translation(**fields)
    assert (response.status_code, batches) == (400, [])
    assert cause in response.json["error"]


@pytest.mark.parametrize(
    "fields",
    [
        {"q": f"<p><b>A</b> {LONG_SENTENCE}" * 20, "format": "html", "alternatives": 15},
        {"q": LONG_SENTENCE * (schema.MAX_CHARACTERS // len(LONG_SENTENCE)), "alternatives": 15},
        {"q": LONG_SENTENCE * (schema.MAX_ALIGNED_CHARACTERS // len(LONG_SENTENCE)), "alignment": True},
    ],
)
def test_large_documents_are_within_the_limits(fields):
    assert post_translation(**fields)[0].status_code == 200


def test_the_directions_of_one_request_share_its_budget(monkeypatch):
    limits = dataclasses.replace(schema.TRANSLATION_LIMITS, total_sentences=1)
    monkeypatch.setattr(service, "TRANSLATION_LIMITS", limits)
    translators = [create_copy_translator(direction=(source, "de")) for source in ("en", "fr")]
    client = create_app(translators).test_client()
    assert client.post("/translate", json={"q": [ENGLISH]}).status_code == 200
    assert client.post("/translate", json={"q": [ENGLISH, "Le chien voit le chat."]}).status_code == 400


def test_a_reply_over_the_size_limit_is_rejected(monkeypatch):
    monkeypatch.setattr(schema, "MAX_RESPONSE_BYTES", 100)
    assert post_translation(q=ENGLISH)[0].status_code == 200
    response, _ = post_translation(q=ENGLISH, alignment=True)
    assert response.status_code == 400
    assert "the reply is larger than 100 bytes" in response.json["error"]
