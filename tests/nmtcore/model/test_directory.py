"""Saving and loading of model directories, and weight initialisation."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

from nmtcore.errors import UserError
from nmtcore.model.directory import load_model, save_model
from nmtcore.model.tokenizer_training import train_tokenizer
from nmtcore.model.weights import initialize_weights
from nmtcore.system import atomic
from tests.support.builders import create_small_config


@pytest.fixture
def directory(demo_model, tmp_path):
    return shutil.copytree(demo_model, tmp_path / "model")


def test_model_directory_has_four_files_and_no_pickle(demo_model):
    expected_names = {"config.json", "model.safetensors", "probe.safetensors", "tokenizer.model"}
    assert {path.name for path in demo_model.iterdir()} == expected_names
    assert json.loads((demo_model / "config.json").read_text())["format_version"] == 1


def test_newer_format_version_is_rejected(directory):
    metadata = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(metadata | {"format_version": 2, "unknown_key": 1}))
    with pytest.raises(UserError, match="format version 2.*upgrade"):
        load_model(directory)


def test_mismatched_tokenizer_is_rejected(directory):
    (directory / "tokenizer.model").write_bytes(train_tokenizer(["a b c"], 300).files["tokenizer.model"])
    with pytest.raises(UserError, match="tokenizer is not the one"):
        load_model(directory)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.model"])
@pytest.mark.parametrize("byte_count", [0, 200])
def test_truncated_file_is_reported(directory, name, byte_count):
    (directory / name).write_bytes((directory / name).read_bytes()[:byte_count])
    with pytest.raises(UserError, match=name):
        load_model(directory)


def test_missing_tensor_is_reported(directory):
    weights = load_model(directory).weights
    del weights["decoder.final_norm.gain"]
    (directory / "model.safetensors").write_bytes(safetensors.numpy.save(weights))
    with pytest.raises(UserError, match="lacks the tensors decoder.final_norm.gain"):
        load_model(directory)


def test_save_replaces_only_a_model_and_preserves_other_files(directory, tmp_path):
    model = load_model(directory)
    (directory / "notes.txt").write_text("user notes")
    save_model(model, directory)
    assert (directory / "notes.txt").read_text() == "user notes"
    assert not (directory / "probe.safetensors").exists()
    with pytest.raises(UserError, match="not a model directory"):
        save_model(model, tmp_path)


def test_failed_atomic_write_preserves_old_contents(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(RuntimeError), atomic.create_file_atomically(tmp_path / "file") as temporary_path:
        temporary_path.write_text("partial")
        raise RuntimeError
    with pytest.raises(RuntimeError), atomic.create_directory_atomically(tmp_path) as temporary_path:
        (temporary_path / "file").write_text("partial")
        raise RuntimeError
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("file", "old")]


def test_matrices_are_initialized_xavier_uniform():
    weights = initialize_weights(create_small_config(width=100, feed_forward_width=300), 0)
    matrix = weights["encoder.layers.0.feed_forward.expand.weight"]
    assert np.abs(matrix).max() == pytest.approx(np.sqrt(6 / 400), rel=1e-2)
    assert matrix.var() == pytest.approx(2 / 400, rel=3e-2)
