"""Loading models that have other dtypes, damaged files or out-of-range sizes, and out-of-memory errors."""

import json
import shutil
import struct
import zipfile

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.torch
import torch

import jaxnmt.training.trainer
import torchnmt
from nmtcore.errors import UserError
from nmtcore.inference.translator import Translator
from nmtcore.model.directory import load_model
from nmtcore.model.weights import initialize_weights
from tests.support.builders import create_small_config
from tests.support.processes import ROOT, run_python

FORMAT_1_DIRECTORY = ROOT / "tests/format_1"
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"


@pytest.fixture
def model_directory(tmp_path):
    return shutil.copytree(FORMAT_1_DIRECTORY / "run/model", tmp_path / "model")


def cast_weights(directory, dtype):
    path = directory / "model.safetensors"
    weights = {name: tensor.to(dtype) for name, tensor in safetensors.torch.load(path.read_bytes()).items()}
    safetensors.torch.save_file(weights, path)
    return weights


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_float_dtypes_load_as_float32(command, model_directory, dtype):
    expected = cast_weights(model_directory, dtype)
    for name, actual in load_model(model_directory).weights.items():
        np.testing.assert_array_equal(actual, expected[name].float().numpy(), strict=True)
    assert command("torchnmt", "translate", model_directory, stdin=b"A dog.").assert_success().out.strip()


def test_bfloat16_loads_in_a_process_without_jax(model_directory):
    cast_weights(model_directory, torch.bfloat16)
    script = (
        "import pathlib, sys; from nmtcore.model.directory import load_model; "
        "print(load_model(pathlib.Path(sys.argv[1])).weights['embeddings.target'].dtype)"
    )
    assert run_python("-c", script, model_directory) == "float32\n"


def test_float32_probe_is_replaced_for_16_bit_weights(command, model_directory):
    cast_weights(model_directory, torch.float16)
    export_arguments = ("torchnmt", "export", model_directory, "--out", model_directory / "model.pt")
    assert "no probe for its 16-bit weights" in command(*export_arguments).assert_success().err
    assert "Added a parity probe" in command("jaxnmt", "verify", model_directory).assert_success().err
    assert "Parity with JAX holds" in command(*export_arguments).assert_success().err


def test_integer_weights_are_rejected(command, model_directory):
    cast_weights(model_directory, torch.int8)
    command("torchnmt", "translate", model_directory).assert_usage_error("model.safetensors", "dtype int8")


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.model", "model.pt"])
def test_git_lfs_pointer_is_reported(command, model_directory, name):
    (model_directory / name).write_text(LFS_POINTER)
    model = model_directory / name if name == "model.pt" else model_directory
    command("torchnmt", "translate", model).assert_usage_error(model_directory / name, "git lfs pull")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"encoder_layers": 5000}, "encoder_layers"),
        ({"max_positions": 10**12}, "max_positions"),
        ({"positions": "relative", "relative_distance": 10**12}, "relative_distance"),
        ({"self_attention": "local", "window": 10**30}, "window"),
        ({"vocabulary": {"start_id": 400}}, "start_id"),
        ({"vocabulary": {"never_generated": [-1]}}, "never_generated"),
    ],
)
def test_out_of_range_config_value_is_rejected(command, model_directory, changes, cause):
    path = model_directory / "config.json"
    metadata = json.loads(path.read_text())
    metadata["model"] |= changes | {
        "vocabulary": metadata["model"]["vocabulary"] | changes.get("vocabulary", {})
    }
    path.write_text(json.dumps(metadata))
    command("torchnmt", "translate", model_directory).assert_usage_error("config.json", cause)


def test_out_of_range_override_is_rejected(command, tmp_path):
    command(
        "jaxnmt", "train", "--out", tmp_path / "run", "model.max_positions=1000000000"
    ).assert_usage_error("max_positions must be at most")


def test_weights_larger_than_memory_are_not_allocated():
    config = create_small_config(width=2**16, heads=2**16, head_width=2**16)
    with pytest.raises(UserError, match="parameters needs more than .* lower model.width"):
        initialize_weights(config, 0)


def test_flipped_bit_in_zip_header_is_rejected(tmp_path):
    content = (FORMAT_1_DIRECTORY / "model.pt").read_bytes()
    with zipfile.ZipFile(FORMAT_1_DIRECTORY / "model.pt") as archive:
        entry = max(archive.infolist(), key=lambda entry: entry.file_size * ("/data/" in entry.filename))
        directory_offset = content.index(entry.filename.encode(), archive.start_dir) - 46
    assert struct.unpack_from("4s", content, directory_offset) == (b"PK\x01\x02",)
    # Version, flags, compression method, DOS attributes and local header offset.
    for field_offset, bit in ((6, 7), (8, 0), (10, 3), (38, 4), (42, 0)):
        damaged = bytearray(content)
        damaged[directory_offset + field_offset] ^= 1 << bit
        (tmp_path / "model.pt").write_bytes(damaged)
        with pytest.raises(UserError, match="model.pt is .*again"):
            torchnmt.load(tmp_path / "model.pt")


def raise_cuda_error():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


FAILING_ALLOCATIONS = {
    "numpy": lambda: np.empty(2**58, np.uint8),
    "jax": lambda: jnp.zeros(2**46).block_until_ready(),
    "torch": lambda: torch.empty(2**56),
    "cuda": raise_cuda_error,
}


@pytest.mark.parametrize("library", FAILING_ALLOCATIONS)
def test_out_of_memory_in_translation_names_the_remedy(command, monkeypatch, library):
    monkeypatch.setattr(Translator, "translate", lambda *args, **kwargs: FAILING_ALLOCATIONS[library]())
    command("torchnmt", "translate", FORMAT_1_DIRECTORY / "run/model", stdin=b"dog").assert_usage_error(
        "out of memory", "--beam"
    )


def test_out_of_memory_in_training_names_the_settings(command, monkeypatch, tiny_run_arguments, tmp_path):
    monkeypatch.setattr(jaxnmt.training.trainer, "train", lambda *args: FAILING_ALLOCATIONS["jax"]())
    command("jaxnmt", "train", "--out", tmp_path / "run", *tiny_run_arguments).assert_usage_error(
        "out of memory", "train.batch_tokens", "train.accumulate", "train.gradient_checkpointing"
    )
