"""`torchnmt export`: its parity check, and the TorchScript file that it writes."""

import json
import os
import shutil
import zipfile

import pytest
import safetensors.numpy
import torch

import torchnmt
from nmtcore.model.directory import load_model
from tests.support.builders import create_random_ids, remove_padding
from tests.support.processes import run_python
from torchnmt.runtime import torchscript


@pytest.fixture
def model_directory(demo_model, tmp_path):
    return shutil.copytree(demo_model, tmp_path / "model")


@pytest.fixture(scope="module")
def exported_module(demo_export):
    return torchscript.load(demo_export)


@pytest.mark.parametrize(
    ("name", "index", "delta", "message"),
    [
        ("encoder.layers.1.feed_forward.contract.bias", 3, 0.01, "encoder_states"),
        ("decoder.layers.0.cross_attention.query.weight", (0, 0), 0.1, "attention"),
        ("decoder.final_norm.gain", 5, float("nan"), "logits"),
        ("embeddings.target", (77, 0), 1e-6, "checksum"),
    ],
)
def test_export_rejects_a_modified_weight(command, model_directory, name, index, delta, message):
    weights = load_model(model_directory).weights
    weights[name][index] += delta
    (model_directory / "model.safetensors").write_bytes(safetensors.numpy.save(weights))
    command("torchnmt", "export", model_directory, "--out", model_directory / "model.pt").assert_usage_error(
        "parity failed", message
    )
    assert not (model_directory / "model.pt").exists()


def test_export_rejects_a_modified_config(command, model_directory):
    metadata = json.loads((model_directory / "config.json").read_text())
    metadata["model"]["activation"] = "gelu"
    (model_directory / "config.json").write_text(json.dumps(metadata))
    command("torchnmt", "export", model_directory, "--out", model_directory / "model.pt").assert_usage_error(
        "parity failed"
    )


@pytest.mark.parametrize("search", ["beam", "default"])
@pytest.mark.parametrize("kind", ["scores", "ids"])
def test_export_rejects_mismatched_search_results(command, model_directory, search, kind):
    probe = safetensors.numpy.load_file(model_directory / "probe.safetensors")
    probe[f"{search}_{kind}"].flat[0] += 0.01 if kind == "scores" else 1
    (model_directory / "probe.safetensors").write_bytes(safetensors.numpy.save(probe))
    command("torchnmt", "export", model_directory, "--out", model_directory / "model.pt").assert_usage_error(
        f"{search} search"
    )


def test_export_warns_when_the_probe_is_missing(command, model_directory):
    (model_directory / "probe.safetensors").unlink()
    result = command(
        "torchnmt", "export", model_directory, "--out", model_directory / "m.pt"
    ).assert_success()
    assert "parity was not checked" in result.err


def test_export_never_overwrites_the_model(command, model_directory):
    command(
        "torchnmt", "export", model_directory, "--out", model_directory / "model.safetensors"
    ).assert_usage_error("part of the model")


def test_export_contains_no_local_paths(demo_export):
    with zipfile.ZipFile(demo_export) as archive:
        contents = b"".join(map(archive.read, archive.namelist()))
    for package in (torchnmt, torch):
        assert os.fsencode(package.__path__[0]) not in contents


def test_plain_torch_runs_the_file_without_this_project(demo_export):
    program = """
import json, sys
sys.modules.update(dict.fromkeys(["nmtcore", "torchnmt", "jaxnmt"]))
import sentencepiece, torch
files = {"config.json": "", "tokenizer.model": ""}
from torch.jit._serialization import load
model = load(sys.argv[1], _extra_files=files)
pieces = sentencepiece.SentencePieceProcessor(model_proto=files["tokenizer.model"])
ids, scores = model(torch.tensor([pieces.encode("The dog sees the cat.", add_eos=True)]))
((_, target),) = json.loads(files["config.json"])["directions"]
print(target, list(scores.shape), pieces.decode(ids[0, 0].tolist()))
"""
    assert run_python("-c", program, demo_export) == "de [1, 1] Der Hund sieht die Katze.\n"


@pytest.mark.parametrize("lengths", [[1], [200, 200, 17, 1, 80]], ids=["1x1", "5x200"])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_file_runs_at_any_shape_on_any_device(demo_export, demo_model, lengths, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    source = torch.tensor(create_random_ids(lengths, size=500))
    ids, scores = torchscript.load(demo_export, map_location=device)(source, n_best=2)
    expected, _ = torchnmt.load(demo_model, "cpu").engine.module(source, n_best=2)
    assert (ids.shape[:2], scores.shape, ids.device.type) == ((len(lengths), 2), (len(lengths), 2), device)
    assert remove_padding(ids.cpu().numpy()) == remove_padding(expected.numpy())


def test_export_hardcodes_no_device(demo_export):
    # The meta device substitutes for a GPU: it takes the same branches, and also rejects CPU tensors.
    module = torchscript.load(demo_export, map_location="meta")
    ids = torch.ones(2, 5, dtype=torch.long)
    assert module.score(ids.to("meta"), ids.to("meta")).is_meta
    # A whole step needs values on the host, so run its parts that do not.
    state, rows = module.init_state(2, 1), torch.arange(2, device="meta")
    state.cache.self_kv.free_entries = rows
    assert module.compute_logits(state, rows, rows).is_meta


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ([5, 3], {}, "batch, length"),
        ([[9999]], {}, "from 0 to"),
        ([[0, 5, 3]], {}, "on the right"),
        ([[5, 3]], {"beam": 4, "n_best": 9}, "n_best"),
    ],
)
def test_exported_forward_validates_its_input(exported_module, source, options, message):
    with pytest.raises(torch.jit.Error, match=message):
        exported_module(torch.tensor(source), **options)


@pytest.mark.parametrize("damage", ["truncated", "bit_flip"])
def test_a_corrupted_export_is_rejected(command, demo_export, tmp_path, damage):
    content = bytearray(demo_export.read_bytes())
    content[len(content) // 3] ^= 1
    (tmp_path / "m.pt").write_bytes(content[:-500] if damage == "truncated" else content)
    command("torchnmt", "translate", tmp_path / "m.pt").assert_usage_error("m.pt")
