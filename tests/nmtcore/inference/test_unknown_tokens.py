"""Restoring letters that are not in t5-small's vocabulary."""

import huggingface_hub
import pytest

import torchnmt
from nmtcore.huggingface.importer import import_model
from nmtcore.model.directory import save_model

MODEL_NAME = "google-t5/t5-small"


@pytest.fixture(scope="module")
def load_t5(tmp_path_factory):
    try:
        huggingface_hub.hf_hub_download(MODEL_NAME, "config.json")
    except OSError:
        pytest.skip(f"{MODEL_NAME} cannot be downloaded here")
    directory = tmp_path_factory.mktemp("t5")

    def load(target_lang):
        save_model(import_model(MODEL_NAME, "en", target_lang), directory)
        return torchnmt.load(directory)

    return load


def test_german_capitals_are_restored_and_other_unknown_tokens_warn(load_t5):
    translator = load_t5("de")
    expected = {
        "Open the window.": "Öffnen Sie das Fenster.",
        "Oil is expensive.": "Öl ist teuer.",
        "Similar results.": "Ähnliche Ergebnisse.",
        "He lives in Egypt.": "Er lebt in Ägypten.",
    }
    for format in ("text", "html", "raw"):
        results = translator.translate(list(expected), format=format)
        assert [result.text for result in results] == list(expected.values())
        assert not any(result.warnings for result in results)
    assert translator.attention("Open the window.").translation == "Öffnen Sie das Fenster."
    name_result, symbol_result = translator.translate(["He reads El País.", "Use a ~ here."], format="raw")
    assert "El País" in name_result.text and symbol_result.warnings == ["unknown_token"]
    (hyphenated,) = translator.translate(
        ["The gov\xadern\xadment pub\xadlished the in\xadfor\xadma\xadtion."]
    )
    assert hyphenated == translator.translate(["The government published the information."])[0]


def test_french_letters_unencodable_in_either_case_are_restored(load_t5):
    (result,) = load_t5("fr").translate(["The work of art is naive."])
    assert (result.text, result.warnings) == ("L'œuvre d'art est naïve.", [])
