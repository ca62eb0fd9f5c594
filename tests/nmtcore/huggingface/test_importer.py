"""Import of Hugging Face checkpoints: the supported file formats, and the rejected checkpoints."""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

import huggingface_hub.constants
import numpy as np
import pytest
import safetensors.torch
import torch

from nmtcore.errors import UserError
from nmtcore.huggingface.importer import import_model
from nmtcore.model.directory import load_model
from parity_tests.checkpoints import build_marian, build_t5

pytestmark = pytest.mark.filterwarnings("ignore:Recommended. pip install sacremoses")


class SavedCheckpoint(NamedTuple):
    model: torch.nn.Module
    directory: Path


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    directory = tmp_path_factory.mktemp("marian")
    return SavedCheckpoint(build_marian(directory, tags=[">>deu<<", ">>fra<<"]), directory)


@pytest.fixture
def marian_directory(reference, tmp_path):
    """A copy of the reference checkpoint that the test may modify."""
    return shutil.copytree(reference.directory, tmp_path / "hf")


@pytest.fixture
def run_import(command, tmp_path):
    return lambda *arguments: command("torchnmt", "import", *arguments, "--out", tmp_path / "model")


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_same_weights(actual_checkpoint, expected_checkpoint):
    actual = import_model(str(actual_checkpoint))
    expected = import_model(str(expected_checkpoint))
    np.testing.assert_equal(actual.weights, expected.weights)


def save_as_bin(directory, tensors):
    (directory / "model.safetensors").unlink()
    torch.save(tensors, directory / "pytorch_model.bin")


def test_imports_bin_file_with_tied_weights_and_position_tables(reference, marian_directory):
    save_as_bin(marian_directory, reference.model.state_dict())
    assert_same_weights(marian_directory, reference.directory)


def test_unused_lm_head_of_old_conversion_is_ignored(reference, marian_directory):
    tensors = reference.model.state_dict()
    save_as_bin(marian_directory, tensors | {"lm_head.weight": torch.rand_like(tensors["lm_head.weight"])})
    assert_same_weights(marian_directory, reference.directory)


def test_cached_bin_checkpoint_imports_offline(reference, marian_directory, tmp_path, monkeypatch):
    save_as_bin(marian_directory, reference.model.state_dict())
    repository = tmp_path / "cache/models--team--model"
    commit = "a" * 40
    snapshot = shutil.copytree(marian_directory, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert_same_weights("team/model", reference.directory)
    (snapshot / "pytorch_model.bin").unlink()
    with pytest.raises(UserError, match="the hub cannot be reached"):
        import_model("team/model")


def test_imports_sharded_checkpoint(reference, marian_directory):
    (marian_directory / "model.safetensors").unlink()
    reference.model.save_pretrained(marian_directory, max_shard_size="10KB")
    assert len(list(marian_directory.glob("model-*.safetensors"))) > 1
    assert_same_weights(marian_directory, reference.directory)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_weights_are_converted_to_float32(reference, marian_directory, dtype):
    tensors = {name: tensor.to(dtype).clone() for name, tensor in reference.model.state_dict().items()}
    safetensors.torch.save_file(tensors, marian_directory / "model.safetensors")
    actual = import_model(str(marian_directory)).weights["embeddings.target"]
    assert actual.dtype == np.float32
    np.testing.assert_array_equal(actual, tensors["lm_head.weight"].float())


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("model.encoder.layernorm_embedding.weight", "does not use"),
        ("model.decoder.embed_tokens.weight", "they differ"),
        ("model.decoder.embed_positions.weight", "sinusoidal position table"),
    ],
)
def test_unexpected_or_inconsistent_tensor_is_rejected(
    run_import, reference, marian_directory, tmp_path, name, cause
):
    tensors = reference.model.state_dict()
    save_as_bin(marian_directory, tensors | {name: tensors.get(name, torch.zeros(3)) + 0.1})
    run_import(marian_directory).assert_usage_error(name, cause)
    assert not (tmp_path / "model").exists()


def test_missing_tensor_is_rejected(run_import, reference, marian_directory):
    name = "model.decoder.layers.1.fc2.bias"
    save_as_bin(
        marian_directory, {key: value for key, value in reference.model.state_dict().items() if key != name}
    )
    run_import(marian_directory).assert_usage_error(name)


def test_bin_file_with_non_tensor_objects_is_rejected(run_import, marian_directory):
    save_as_bin(marian_directory, {"model.shared.weight": json.JSONDecoder})
    run_import(marian_directory).assert_usage_error("more than tensors")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "bart"}, "architecture 'bart'"),
        ({"activation_function": "mish"}, "activation 'mish'"),
        ({"decoder_ffn_dim": 99}, "decoder_ffn_dim differ"),
        ({"d_model": 32}, "has shape"),
        ({"d_model": None}, "lacks d_model"),
    ],
)
def test_unsupported_architecture_is_rejected(run_import, marian_directory, changes, cause):
    update_json(marian_directory / "config.json", **changes)
    run_import(marian_directory).assert_usage_error(cause)


def test_missing_directory_or_file_is_reported(run_import, marian_directory, tmp_path):
    run_import(tmp_path / "missing").assert_usage_error("no directory")
    (marian_directory / "target.spm").unlink()
    run_import(marian_directory).assert_usage_error("no target.spm")


def test_marian_language_options_are_validated(run_import, marian_directory):
    run_import(marian_directory, "--source-lang", "fi").assert_usage_error("is en, not fi")
    update_json(marian_directory / "tokenizer_config.json", target_lang="ROMANCE")
    run_import(marian_directory).assert_usage_error("--target-lang", "deu, fra")
    run_import(marian_directory, "--target-lang", "it").assert_usage_error("--target-lang", "deu, fra")
    assert "'>>deu<<'" in run_import(marian_directory, "--target-lang", "de").assert_success().err


@pytest.fixture(scope="module")
def multilingual_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tagged")
    codes = ["por", "pob", "cmn", "cmn_Hans", "cmn_Hant", "yue_Hant", "nob", "nno"]
    build_marian(directory, tags=[f">>{code}<<" for code in codes])
    return directory


@pytest.mark.parametrize(
    ("declared", "requested", "target", "tag"),
    [
        ("pt", None, "pt", ">>por<<"),
        ("pt", "pt-BR", "pt-BR", ">>pob<<"),
        ("por", "pt_PT", "pt-PT", ">>por<<"),
        ("zho", None, "zh", ">>cmn_Hans<<"),
        ("zho", "zh-CN", "zh-CN", ">>cmn_Hans<<"),
        ("zho", "zh-TW", "zh-TW", ">>cmn_Hant<<"),
        ("zho", "cmn_Hant", "zh-Hant", ">>cmn_Hant<<"),
        ("zho", "yue", "yue", ">>yue_Hant<<"),
        ("no", None, "no", ">>nob<<"),
        ("eng", None, "en", ""),
    ],
)
def test_marian_target_language_selects_tag(multilingual_directory, declared, requested, target, tag):
    update_json(multilingual_directory / "tokenizer_config.json", target_lang=declared)
    metadata = import_model(str(multilingual_directory), target_lang=requested).metadata
    assert (metadata.directions[0].target, metadata.tokenizer.source_prefix) == (target, tag)


@pytest.mark.parametrize(("declared", "options"), [("ara", {}), (None, {}), ("pt", {"prefix": ">>bra<<"})])
def test_unresolved_target_tag_error_lists_available_tags(multilingual_directory, declared, options):
    update_json(multilingual_directory / "tokenizer_config.json", target_lang=declared)
    with pytest.raises(UserError, match="cmn_Hant, nno, nob, pob, por"):
        import_model(str(multilingual_directory), **options)


def test_t5_languages_select_task_prefix(run_import, tmp_path):
    tasks = {"translation_en_to_fr": {"prefix": "translate English to French: "}}
    build_t5(tmp_path / "hf")
    update_json(tmp_path / "hf" / "config.json", task_specific_params=tasks)
    run_import(tmp_path / "hf", "--target-lang", "fr").assert_success()
    assert load_model(tmp_path / "model").metadata.tokenizer.source_prefix == "translate English to French: "
    run_import(tmp_path / "hf", "--target-lang", "el").assert_usage_error(
        "not trained on 'translate English to Greek: '"
    )
    run_import(tmp_path / "hf", "--target-lang", "zz").assert_usage_error("ISO 639")
    run_import(tmp_path / "hf", "--target-lang", "el", "--prefix", "").assert_success()


def test_verify_adds_the_probe_and_then_checks_it(run_import, command, marian_directory, tmp_path):
    model = tmp_path / "model"
    run_import(marian_directory).assert_success()
    assert "parity was not checked" in command("torchnmt", "export", model, "--out", tmp_path / "m.pt").err
    assert "Added a parity probe" in command("jaxnmt", "verify", model).assert_success().err
    assert "The probe holds" in command("jaxnmt", "verify", model).assert_success().err
    metadata = json.loads((model / "config.json").read_text())
    update_json(model / "config.json", model=metadata["model"] | {"scale_embeddings": False})
    command("jaxnmt", "verify", model).assert_usage_error("parity failed")
