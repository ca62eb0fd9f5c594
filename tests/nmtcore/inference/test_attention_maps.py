import dataclasses
import xml.etree.ElementTree

import matplotlib
import numpy as np
import pytest

import jaxnmt
import torchnmt
from jaxnmt.data.demo_grammar import SHOWCASE
from nmtcore.huggingface.importer import import_model
from nmtcore.inference.attention_plot import plot_attention
from nmtcore.model.directory import save_model
from parity_tests.checkpoints import build_marian, build_t5

ENGLISH, GERMAN = SHOWCASE[1]


def test_jax_and_the_export_return_the_same_attention_weights(demo_model, demo_export):
    jax_maps = jaxnmt.load(demo_model).attention(ENGLISH)
    export_maps = torchnmt.load(demo_export).attention(ENGLISH)
    source_length, target_length = len(export_maps.source_tokens), len(export_maps.target_tokens)
    assert export_maps.translation == GERMAN
    for kind, shape in (
        ("encoder", (source_length, source_length)),
        ("decoder", (target_length, target_length)),
        ("cross", (target_length, source_length)),
    ):
        weights = getattr(export_maps, kind)
        assert weights.shape == (2, 4, *shape)
        np.testing.assert_allclose(weights.sum(-1), 1, atol=1e-5)
        np.testing.assert_allclose(weights, getattr(jax_maps, kind), atol=1e-5)


def test_alignment_links_reordered_words(demo_export):
    maps = torchnmt.load(demo_export).attention(ENGLISH, GERMAN)
    assert (maps.source_words, maps.target_words) == (ENGLISH.split(), GERMAN.split())
    links = {maps.target_words[link.target]: maps.source_words[link.source] for link in maps.alignment()}
    assert [links[word] for word in ("hilft", "Frau", "Kind.")] == ["helps", "woman", "child."]


@pytest.mark.filterwarnings("ignore:Recommended. pip install sacremoses")
@pytest.mark.parametrize(
    ("build_checkpoint", "prefix"), [(build_t5, "the task: "), (build_marian, ">>deu<<")]
)
def test_source_words_exclude_the_prefix(tmp_path, build_checkpoint, prefix):
    build_checkpoint(tmp_path / "hf")
    save_model(import_model(str(tmp_path / "hf"), prefix=prefix), tmp_path / "model")
    maps = torchnmt.load(tmp_path / "model").attention(ENGLISH, GERMAN)
    assert (maps.source_words, maps.target_words) == (ENGLISH.split(), GERMAN.split())
    assert maps.cross.shape[-1] == len(maps.source_tokens)


def test_attention_command_writes_a_png(command, demo_export, tmp_path):
    result = command(
        "torchnmt", "attention", demo_export, ENGLISH, "--out", tmp_path / "a.png"
    ).assert_success()
    assert result.out == GERMAN + "\n"
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("options", "expected_titles"),
    [
        (
            ["--kind", "encoder", "--layer", 1, "--head", "all"],
            [f"layer 1, head {head}" for head in range(4)],
        ),
        (["--layer", "all"], ["layer 0, mean of heads", "layer 1, mean of heads"]),
    ],
)
def test_svg_has_panel_titles_and_token_labels(command, demo_export, tmp_path, options, expected_titles):
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        command(
            "torchnmt", "attention", demo_export, ENGLISH, "--out", tmp_path / "a.svg", *options
        ).assert_success()
    texts = [node.text for node in xml.etree.ElementTree.parse(tmp_path / "a.svg").findall(".//{*}text")]
    assert [text for text in texts if text.startswith("layer")] == expected_titles
    assert {"▁woman", "</s>"} <= set(texts)


def test_token_labels_are_not_parsed_as_math_or_markup(demo_export, tmp_path):
    maps = torchnmt.load(demo_export).attention(ENGLISH)
    special_tokens = ["$x^$", "<script>", "-->"]
    maps = dataclasses.replace(maps, source_tokens=special_tokens + maps.source_tokens[3:])
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        plot_attention(maps, tmp_path / "a.svg")
    assert set(special_tokens) <= {
        node.text for node in xml.etree.ElementTree.parse(tmp_path / "a.svg").findall(".//{*}text")
    }


@pytest.mark.parametrize(
    ("sentence", "options", "expected_message"),
    [
        ("A dog.", ["--layer", 2], "from 0 to 1"),
        ("A dog.", ["--kind", "self"], "encoder, decoder, cross"),
        ("A dog.", ["--out", "a.jpg"], ".png or .svg"),
        (" ", [], "empty"),
        ("dog " * 600, [], "the limit is 512"),
    ],
    ids=["layer", "kind", "format", "empty", "long"],
)
def test_invalid_arguments_are_usage_errors(command, demo_export, sentence, options, expected_message):
    command("torchnmt", "attention", demo_export, sentence, *options).assert_usage_error(expected_message)
