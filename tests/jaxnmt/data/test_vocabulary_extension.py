"""Fine-tuning an imported model on a corpus with characters that its vocabulary lacks."""

import json

import numpy as np
import pytest

import torchnmt
from jaxnmt.config.schema import Config
from jaxnmt.data.vocabulary_extension import extend_embeddings, extend_vocabulary
from jaxnmt.training.distributed import ProcessGroup
from jaxnmt.training.validation import Validator
from nmtcore.huggingface.importer import import_model
from nmtcore.inference.translator import Translator
from nmtcore.languages import Direction
from nmtcore.model.directory import Model, load_model, save_model
from parity_tests.checkpoints import ENGLISH, GERMAN, build_marian, build_t5
from tests.support.builders import write_pairs
from tests.support.engines import create_runtime_engine

pytestmark = pytest.mark.filterwarnings("ignore:Recommended. pip install sacremoses")
PAIRS = [
    (f"{source} {{Ø}}", f"Öl <{target}> {{{{Ä}}}}") for source, target in zip(ENGLISH, GERMAN, strict=True)
]


@pytest.mark.parametrize(
    ("build_checkpoint", "options"), [(build_t5, {}), (build_marian, {}), (build_marian, {"separate": True})]
)
def test_extended_vocabulary_round_trips_the_corpus_and_preserves_translations(
    tmp_path, build_checkpoint, options
):
    build_checkpoint(tmp_path, **options)
    pretrained = import_model(str(tmp_path), prefix="")
    metadata, tokenizer = extend_vocabulary(pretrained.metadata, pretrained.tokenizer, PAIRS)
    sources, targets = zip(*PAIRS, strict=True)
    assert [tokenizer.decode(ids) for ids in tokenizer.encode_target(targets)] == list(targets)
    assert all(tokenizer.source_unknown_id not in ids for ids in tokenizer.encode_source(sources))
    assert extend_vocabulary(metadata, tokenizer, PAIRS) == (metadata, tokenizer)

    extended = Model(metadata, tokenizer, extend_embeddings(pretrained, metadata.model.vocabulary, tokenizer))
    save_model(extended, tmp_path / "extended")
    engine = create_runtime_engine(pretrained.metadata.model, pretrained.weights)
    translators = (
        Translator(engine, pretrained.metadata, pretrained.tokenizer),
        torchnmt.load(tmp_path / "extended"),
    )
    original_texts, extended_texts = (
        [result.text for result in translator.translate([*ENGLISH[:5], "a < b"], beam=1)]
        for translator in translators
    )
    assert original_texts == extended_texts


def test_fine_tuning_trains_only_the_added_rows_of_frozen_embeddings(command, tmp_path):
    build_t5(tmp_path / "hf")
    pretrained = import_model(str(tmp_path / "hf"))
    save_model(pretrained, tmp_path / "pretrained")
    files = write_pairs(tmp_path, PAIRS[:60])
    flags = ["--init", tmp_path / "pretrained", "data.hold_out=2"]
    report = json.loads(command("jaxnmt", "inspect", *files.values(), *flags, "--json").assert_success().out)
    flags += ["--source", files["source"], "--target", files["target"], "--out", tmp_path / "run"]
    stderr = (
        command("jaxnmt", "train", *flags, "train.steps=4", "train.batch_tokens=256").assert_success().err
    )
    assert "Added to the vocabulary" in stderr
    command("jaxnmt", "convert", tmp_path / "run", "--out", tmp_path / "last").assert_success()
    model = load_model(tmp_path / "last")
    old_rows = pretrained.weights["embeddings.target"]
    encoded = model.tokenizer.encode_source([source for source, _ in PAIRS[:60]])
    encoded += model.tokenizer.encode_target([target for _, target in PAIRS[:60]])
    assert report["lengths"][-1]["to"] == max(map(len, encoded))
    assert model.tokenizer.can_round_trip(PAIRS[0][1])
    rows = model.weights["embeddings.target"]
    initial_weights = extend_embeddings(pretrained, model.metadata.model.vocabulary, model.tokenizer)
    initial_rows = initial_weights["embeddings.target"]
    np.testing.assert_array_equal(rows[: len(old_rows)], old_rows)
    assert (rows != initial_rows)[len(old_rows) :].any(1).all()


def test_validation_scores_the_text_that_serving_returns(demo_model):
    model = load_model(demo_model)
    sources = [f"• {first} {second} 😀" for first, second in zip(ENGLISH[:4], ENGLISH[4:], strict=False)]
    served_texts = [result.text for result in torchnmt.load(demo_model).translate(sources, beam=1)]
    pairs = {Direction("en", "de"): list(zip(sources, served_texts, strict=True))}
    validator = Validator(model, pairs, Config(data={"dataset": "demo"}), ProcessGroup())
    assert validator(model.weights, 0).bleu == pytest.approx(100)
