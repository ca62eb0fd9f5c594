"""A trained model, through the Translator of each twin."""

import pytest

import jaxnmt
import torchnmt
from jaxnmt.data.demo_grammar import generate_demo_splits
from nmtcore.errors import UserError

SOURCES, REFERENCES = zip(*generate_demo_splits()["test"], strict=True)


@pytest.fixture(scope="module")
def translators(demo_model, demo_export):
    return {
        "jax": jaxnmt.load(demo_model),
        "torch": torchnmt.load(demo_model),
        "script": torchnmt.load(demo_export),
    }


@pytest.fixture(params=["jax", "torch", "script"])
def translator(request, translators):
    return translators[request.param]


def test_held_out_translations_are_correct_and_identical(translators):
    jax_texts, torch_texts, script_texts = (
        [result.text for result in translator.translate(SOURCES)] for translator in translators.values()
    )
    assert jax_texts == torch_texts == script_texts
    correct_count = sum(text == reference for text, reference in zip(jax_texts, REFERENCES, strict=True))
    assert correct_count >= 0.9 * len(SOURCES)


def test_blank_inputs_give_empty_outputs_in_input_order(translator):
    results = translator.translate(["The dog sees the cat.", "", " \t", SOURCES[0]])
    assert [result.text for result in results] == ["Der Hund sieht die Katze.", "", "", REFERENCES[0]]
    assert translator.translate([]) == []


def test_n_best_is_ranked_and_scoring_agrees_with_the_search(translator):
    (best,) = translator.translate(["The dog sees the cat."], n_best=3)
    scores = [best.score, *(alternative.score for alternative in best.alternatives)]
    assert len(scores) == 3
    assert scores == sorted(scores, reverse=True)
    best_score, wrong_score = translator.score(
        ["The dog sees the cat."] * 2, [best.text, "Die Katze sieht den Hund."]
    )
    assert best_score == pytest.approx(best.score, abs=1e-5)
    assert wrong_score < best_score


def test_samples_depend_on_the_seed_and_not_on_the_engine(translators):
    def sample_texts(name, seed):
        (best,) = translators[name].translate(["The dog sees the cat."], temperature=1.5, n_best=3, seed=seed)
        return [best.text, *(alternative.text for alternative in best.alternatives)]

    assert (
        sample_texts("jax", 1)
        == sample_texts("torch", 1)
        == sample_texts("script", 1)
        != sample_texts("script", 2)
    )
    assert len(set(sample_texts("script", 1))) == 3


def test_a_truncated_translation_is_flagged(translators):
    (complete,) = translators["script"].translate(["The dog sees the cat."])
    (shortened,) = translators["script"].translate(
        ["The dog sees the cat."], max_length_ratio=0, max_length_extra=2
    )
    assert (complete.truncated, shortened.truncated, shortened.text) == (False, True, "Der Hund")


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        ("one string", {}, "list of strings"),
        ([None], {}, "list of strings"),
        (["\ud800"], {}, "text 1 is not valid Unicode"),
        (["a", "dog " * 6000], {"format": "raw"}, "text 2 has 6,001 tokens"),
        (["a"], {"format": "pdf"}, "text, html or raw"),
        (["a"], {"format": "raw", "glossary": {"a": "b"}}, "a glossary needs"),
        (["a"], {"beams": 4}, "did you mean 'beam'"),
        (["a"], {"beam": 2, "n_best": 3}, "more than beam"),
        (["a"], {"top_k": 5}, "give a temperature"),
        (["a"], {"beam": 4, "temperature": 1}, "has no beam"),
    ],
)
def test_invalid_input_is_rejected(translators, texts, options, message):
    with pytest.raises(UserError, match=message):
        translators["torch"].translate(texts, **options)
