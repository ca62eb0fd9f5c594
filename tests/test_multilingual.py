"""One model with two target languages: German, and the synthetic "xx", which is uppercase German."""

import json
import random
import string

import pytest

import jaxnmt
import torchnmt
from nmtcore.errors import UserError
from nmtcore.model.tokenizer_training import train_tokenizer
from tests.support.builders import TINY_RUN
from tests.support.processes import run_python
from torchnmt.serve.app import create_app

LEXICON = {"one": "eins", "two": "zwei", "three": "drei", "four": "vier", "five": "fünf"}


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    """A model that translates the first word of its input."""
    directory = tmp_path_factory.mktemp("multilingual")
    rng = random.Random(0)
    rows = ["en,de,xx"]
    for _ in range(600):
        words = rng.choices(list(LEXICON), k=rng.randint(3, 6))
        target = LEXICON[words[0]]
        rows.append(f"{' '.join(words)},{target},{target.upper()}")
    (directory / "a.csv").write_text("\n".join(rows), encoding="utf-8")
    corpus_options = ["--corpus", directory / "a.csv", "--source-lang", "en", "--target-lang", "de,xx"]
    overrides = [
        *TINY_RUN,
        "data.max_ratio=null",
        "train.steps=150",
        "train.validate_every=150",
        "train.checkpoint_every=150",
        "train.log_every=50",
        "optimizer.learning_rate=0.03",
        "augment.casing=0",
        "augment.reversed_epochs=0",
    ]
    run_python("scripts/train_jax.py", "--out", directory, *corpus_options, *overrides)
    return directory / "model"


def detect_languages(texts):
    """Return the set of languages. A text in neither language is included as is, for the failure message."""
    return {
        "de" if text in LEXICON.values() else "xx" if text.lower() in LEXICON.values() else text
        for text in texts
    }


@pytest.mark.parametrize("twin", [jaxnmt, torchnmt])
def test_target_lang_selects_the_output_language(model_directory, twin):
    translator = twin.load(model_directory)
    sources = ["two one four", "five five one", "one two >>de<< >>xx<<"]
    for language in ("de", "xx"):
        results = translator.translate(sources, target_lang=language)
        assert detect_languages(result.text for result in results) == {language}
    (german_score,) = translator.score(sources[:1], ["zwei"], target_lang="DE-at")
    (uppercase_score,) = translator.score(sources[:1], ["zwei"], target_lang="xx")
    assert german_score > uppercase_score
    with pytest.raises(UserError, match="into de, xx; choose with --target-lang"):
        translator.translate(sources)
    with pytest.raises(UserError, match="into de, xx, not 'fr'"):
        translator.translate(sources, target_lang="fr")


def test_export_can_be_restricted_to_one_target_language(command, model_directory, tmp_path):
    export_path = tmp_path / "xx.pt"
    command(
        "torchnmt", "export", model_directory, "--out", export_path, "--target-lang", "xx"
    ).assert_success()
    stdin = b"two one four\n"
    actual = command("torchnmt", "translate", export_path, stdin=stdin).assert_success().out
    expected = command("torchnmt", "translate", model_directory, "--target-lang", "xx", stdin=stdin).out
    assert actual == expected
    assert detect_languages(actual.split()) == {"xx"}
    result = command("torchnmt", "translate", export_path, "--target-lang", "de", stdin=stdin)
    result.assert_usage_error("into xx, not 'de'")


def test_server_routes_by_target_language(model_directory):
    client = create_app([torchnmt.load(model_directory)]).test_client()
    for language in ("de", "xx"):
        response = client.post("/translate", json={"q": ["two one four"], "source": "en", "target": language})
        assert detect_languages(response.json["translatedText"]) == {language}
    assert "en to de, en to xx" in client.post("/translate", json={"q": "one"}).json["error"]


def test_language_tag_is_not_encoded_from_text_generated_or_in_attention_maps(model_directory):
    translator = torchnmt.load(model_directory).for_target("xx")
    (ids,) = translator.tokenizer.encode_source([">>de<< one"])
    config = json.loads((model_directory / "config.json").read_text())
    suppressed_ids = config["model"]["vocabulary"]["never_generated"]
    assert [token_id in suppressed_ids for token_id in ids] == [True] + [False] * (len(ids) - 1)
    assert translator.attention("two one four").source_words == ["two", "one", "four"]


def test_shared_vocabulary_of_80000_pieces_round_trips():
    rng = random.Random(0)
    words = ["".join(rng.choices(string.ascii_letters, k=8)) for _ in range(30_000)]
    tokenizer = train_tokenizer(words, 80_000, ["de", "fr"]).for_target("fr")
    encoded = tokenizer.encode_source(words)
    assert tokenizer.vocabulary.target_size == 80_000
    assert max(map(max, encoded)) > 2**16
    assert [tokenizer.decode(ids) for ids in encoded] == words
