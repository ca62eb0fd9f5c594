"""The parity check, on an engine whose search results are altered."""

import numpy as np
import pytest
import safetensors.numpy

import torchnmt
from nmtcore.errors import UserError
from nmtcore.inference.probe import check_probe, create_probe, read_probe
from nmtcore.model.directory import load_model
from tests.support.builders import PAD_ID
from tests.support.engines import create_runtime_engine
from tests.support.processes import ROOT

STORED_MODEL = ROOT / "tests/format_1/run/model"


def create_engine(alter_ids):
    engine = torchnmt.load(STORED_MODEL, "cpu").engine
    search = engine.search

    def altered_search(source, options):
        ids, scores = search(source, options)
        return alter_ids(ids, options), scores

    engine.search = altered_search
    return engine


@pytest.mark.parametrize(
    ("alter_ids", "expected_message"),
    [
        (lambda ids, _: np.where(ids == PAD_ID, PAD_ID, 7), "beam search"),
        (lambda ids, _: ids[:, ::-1], "beam search"),
        (lambda ids, options: np.full_like(ids, 7) if options.pruning_margin else ids, "default search"),
    ],
    ids=["one token everywhere", "reordered", "only when pruning"],
)
def test_wrong_ids_with_correct_scores_fail_parity(alter_ids, expected_message):
    with pytest.raises(UserError, match=expected_message):
        check_probe(read_probe(STORED_MODEL), load_model(STORED_MODEL), create_engine(alter_ids))


def test_different_ids_pass_parity_if_their_scores_tie():
    model = load_model(STORED_MODEL)
    original = create_probe(model, create_runtime_engine(model.metadata.model, model.weights))
    token, embeddings = original["beam_ids"][0, 0, 0], model.weights["embeddings.target"]
    duplicate_token = next(index for index in range(4, len(embeddings)) if index not in original["beam_ids"])
    embeddings[duplicate_token] = embeddings[token]
    engine = create_runtime_engine(model.metadata.model, model.weights)
    probe = create_probe(model, engine)
    ids = probe["beam_ids"]
    probe["beam_ids"] = np.where(ids == token, duplicate_token, np.where(ids == duplicate_token, token, ids))
    assert (probe["beam_ids"] != ids).any()
    assert max(check_probe(probe, model, engine).values()) < 1e-6


@pytest.mark.parametrize("header", [None, b"[]", b'{"format_version": 1}'])
def test_invalid_probe_file_error_names_the_file(tmp_path, header):
    tensors = {"x": np.zeros(2)} | ({"header": np.frombuffer(header, np.uint8)} if header else {})
    safetensors.numpy.save_file(tensors, tmp_path / "probe.safetensors")
    with pytest.raises(UserError, match="probe.safetensors.*jaxnmt verify"):
        read_probe(tmp_path)
