"""Imported Marian and T5 checkpoints match transformers in both twins."""

import huggingface_hub
import jax
import numpy as np
import pytest

import jaxnmt
import torchnmt
from jaxnmt.config.schema import OptimizerConfig, TrainConfig
from jaxnmt.data.packing import BatchPacker
from jaxnmt.data.token_store import encode_pairs
from jaxnmt.model.params import weights_to_params
from jaxnmt.model.transformer import Transformer
from jaxnmt.training.loss import Objective
from jaxnmt.training.optimizer import build_optimizer
from jaxnmt.training.sharding import DeviceMesh
from jaxnmt.training.step import TrainStep, split_batch
from nmtcore.huggingface.importer import import_model
from nmtcore.readers.lines import read_lines
from parity_tests.checkpoints import ENGLISH, GERMAN, build_marian, build_t5
from parity_tests.oracle import Oracle, assert_matches_oracle, create_search_options

pytestmark = pytest.mark.filterwarnings("ignore:Recommended. pip install sacremoses")
SOURCES, TARGETS = [*ENGLISH[:6], "Ünknown ☃ signs", "a"], [*GERMAN[:6], "Fremde ☃ Zeichen", "e"]
SEARCHES = [create_search_options(20, beam=4, n_best=4), create_search_options(20, beam=1)]
T5_PREFIX = "translate English to German: "


@pytest.fixture
def import_checkpoint(command, tmp_path):
    """A function that imports a checkpoint, and returns its JAX and Torch translators."""

    def run_import(checkpoint, *options, program="torchnmt"):
        command(program, "import", checkpoint, "--out", tmp_path / "model", *options).assert_success()
        return [jaxnmt.load(tmp_path / "model"), torchnmt.load(tmp_path / "model")]

    return run_import


def test_marian_with_a_shared_vocabulary_and_language_tags(import_checkpoint, command, tmp_path):
    build_marian(tmp_path / "hf", tags=[">>deu<<", ">>fra<<"], languages=("en", "mul"))
    twins = import_checkpoint(tmp_path / "hf", "--target-lang", "fr", program="jaxnmt")
    result = command("torchnmt", "export", tmp_path / "model", "--out", tmp_path / "m.pt")
    assert "Parity with JAX holds" in result.err
    twins.append(torchnmt.load(tmp_path / "m.pt"))
    oracle = Oracle(tmp_path / "hf", ">>fra<< ")
    assert twins[2].tokenizer.encode_source(SOURCES) == oracle.encode_sources(SOURCES)
    assert (
        twins[2].tokenizer.encode_source([">>deu<< a dog"]) == oracle.tokenizer([">>deu<< a dog"]).input_ids
    )
    assert_matches_oracle(oracle, twins, SOURCES, TARGETS, SEARCHES)
    # A language tag applies to every sentence of its text.
    (joint_result,) = twins[2].translate([">>deu<< a dog\na man"], beam=1)
    separate_results = twins[2].translate([">>deu<< a dog", ">>deu<< a man"], format="raw", beam=1)
    # Random weights may generate an empty translation, which falls back to the source.
    assert joint_result.text.split("\n") == [
        separate_results[0].text or "a dog",
        separate_results[1].text or "a man",
    ]
    assert len({len(ids) for n_best in oracle.search(SOURCES, SEARCHES[0]) for ids in n_best}) > 2

    other_searches = [
        create_search_options(20, beam=3, n_best=2, stop="exact"),
        create_search_options(20, beam=5, n_best=5, length_penalty=0.6),
    ]
    assert_matches_oracle(oracle, twins[2:], SOURCES, TARGETS, other_searches)


def test_marian_with_separate_vocabularies(import_checkpoint, tmp_path):
    build_marian(tmp_path / "hf", separate=True, activation_function="gelu", scale_embedding=False)
    twins, oracle = import_checkpoint(tmp_path / "hf"), Oracle(tmp_path / "hf")
    assert twins[0].directions == (("en", "de"),)
    # One source piece has the id that pads targets. It must not be treated as padding.
    pieces_by_id = {token_id: piece for piece, token_id in oracle.tokenizer.encoder.items()}
    piece_text = oracle.tokenizer.convert_tokens_to_string([pieces_by_id[oracle.pad_id]])
    candidates = [*ENGLISH, piece_text, "x" + piece_text]
    sources = [next(text for text in candidates if oracle.pad_id in oracle.encode_sources([text])[0])]
    assert_matches_oracle(oracle, twins, sources + SOURCES[1:], TARGETS, SEARCHES)


@pytest.mark.parametrize(
    "options", [{}, {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}], ids=["v1.0", "v1.1"]
)
def test_t5_saved_by_transformers_5(import_checkpoint, tmp_path, options):
    build_t5(tmp_path / "hf", **options)
    (tmp_path / "hf" / "spiece.model").unlink()
    twins, oracle = import_checkpoint(tmp_path / "hf"), Oracle(tmp_path / "hf", T5_PREFIX)
    assert twins[0].tokenizer.encode_source(SOURCES) == oracle.encode_sources(SOURCES)
    assert_matches_oracle(oracle, twins[1:], SOURCES, TARGETS, SEARCHES)


@pytest.mark.parametrize("build_checkpoint", [build_marian, build_t5])
def test_jax_trains_an_imported_model(build_checkpoint, tmp_path):
    build_checkpoint(tmp_path)
    model = import_model(str(tmp_path))
    store = encode_pairs(list(zip(SOURCES, TARGETS, strict=True)), model.tokenizer)
    batch = split_batch(BatchPacker(model.metadata.model.vocabulary.pad_id, 512).pack_all(store)[0], 1)
    optimizer = build_optimizer(
        OptimizerConfig(name="adamw", learning_rate=0.02, warmup=0, decay="linear"), 60
    )
    step = TrainStep(Transformer(model.metadata.model), optimizer, TrainConfig(), Objective())
    state = step.init_state(model.weights)
    initial_params = weights_to_params(model.weights)
    losses = []
    compiled_step = DeviceMesh().compile_train_step(step, state)
    for step_index in range(60):
        state, metrics = compiled_step(state, batch, step_index, 0)
        losses.append(float(metrics.loss))
    assert losses[-1] < 0.75 * losses[0]
    assert not any(jax.tree.leaves(jax.tree.map(np.array_equal, state.params, initial_params)))


@pytest.mark.parametrize(
    ("name", "prefix"),
    [
        ("google-t5/t5-small", T5_PREFIX),
        ("google/flan-t5-small", T5_PREFIX),
        ("Helsinki-NLP/opus-mt-en-de", ""),
    ],
)
def test_real_checkpoints(import_checkpoint, real_data, name, prefix):
    """A short version of benchmarks/quality/transformers_parity.py."""
    sources, targets = (list(read_lines(real_data(f"wmt/newstest2013.{lang}")))[:4] for lang in ("en", "de"))
    try:
        huggingface_hub.hf_hub_download(name, "config.json")
    except OSError:
        pytest.skip(f"{name} cannot be downloaded here")
    twins, oracle = import_checkpoint(name), Oracle(name, prefix)
    assert twins[0].tokenizer.encode_source(sources) == oracle.encode_sources(sources)
    assert_matches_oracle(
        oracle,
        twins,
        sources,
        targets,
        [create_search_options(32, beam=1), create_search_options(32, beam=4)],
    )
