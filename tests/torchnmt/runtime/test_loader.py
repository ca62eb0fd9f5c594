"""An export's weights are read as data. Only `--engine torchscript` runs the file's code."""

import io
import pickle
import zipfile

import pytest
import torch

import torchnmt
from nmtcore.errors import UserError
from tests.support.builders import (
    ARCHITECTURE_VARIANTS,
    STORED_FILES,
    create_random_weights,
    create_small_config,
)
from tests.support.engines import compile_to_bytes
from torchnmt.runtime.quantization import quantize_weights
from torchnmt.runtime.torchscript import read_weights

SOURCES = ["The dog sees the cat.", "A man eats."]


def rewrite_export(path, replace):
    """Copy the stored export to `path`, with `replace(name, content)` as each entry's content."""
    with zipfile.ZipFile(STORED_FILES / "model.pt") as reader, zipfile.ZipFile(path, "w") as writer:
        for name in reader.namelist():
            writer.writestr(name, replace(name, reader.read(name)))
    return path


@pytest.mark.parametrize(("variant", "precision"), [("post_norm", "int8"), ("rms_gated", "bf16")])
def test_an_archive_returns_the_tensors_that_it_was_given(variant, precision):
    config = create_small_config(**ARCHITECTURE_VARIANTS[variant])
    weights = create_random_weights(config)
    with zipfile.ZipFile(io.BytesIO(compile_to_bytes(config, weights, precision))) as archive:
        actual = read_weights(archive, "archive", config)
    torch.testing.assert_close(actual, quantize_weights(weights, precision), rtol=0, atol=0)


def test_both_engines_translate_a_format_1_export_alike(command):
    stdin = "\n".join(SOURCES).encode()
    outputs = [
        command("torchnmt", "translate", STORED_FILES / "model.pt", "--engine", engine, stdin=stdin)
        .assert_success()
        .out
        for engine in ("auto", "torchscript")
    ]
    assert outputs[0] == outputs[1] and outputs[0].count("\n") == 2


def test_only_the_torchscript_engine_reads_the_code(tmp_path):
    path = rewrite_export(tmp_path / "m.pt", lambda name, content: b"!" if name.endswith(".py") else content)
    assert torchnmt.load(path).translate(SOURCES) == torchnmt.load(STORED_FILES / "model.pt").translate(
        SOURCES
    )
    with pytest.raises(UserError, match="m.pt"):
        torchnmt.load(path, engine="torchscript")


def test_a_pickle_that_calls_a_function_is_rejected(tmp_path):
    class CreateFile:
        def __reduce__(self):
            return open, (str(tmp_path / "created"), "w")

    payload = pickle.dumps(CreateFile())
    path = rewrite_export(
        tmp_path / "m.pt", lambda name, content: payload if name.endswith("/data.pkl") else content
    )
    with pytest.raises(UserError, match="not data"):
        torchnmt.load(path)
    assert not (tmp_path / "created").exists()


def test_a_config_that_does_not_match_the_weights_is_rejected(tmp_path):
    def change_width(name, content):
        return content.replace(b'"feed_forward_width": ', b'"feed_forward_width": 1')

    with pytest.raises(UserError, match="feed_forward.expand.weight"):
        torchnmt.load(rewrite_export(tmp_path / "m.pt", change_width))


@pytest.mark.parametrize(
    ("program", "message"), [("torchnmt", "is a model directory"), ("jaxnmt", "torchnmt translate")]
)
def test_the_torchscript_engine_needs_an_export(command, program, message):
    command(program, "translate", STORED_FILES / "run/model", "--engine", "torchscript").assert_usage_error(
        message
    )
