"""Files of format version 1 still load. `format_1/` holds a four-step run on the synthetic grammar."""

import hashlib
import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest

import jaxnmt
import torchnmt
from jaxnmt.data.demo_grammar import generate_demo_splits
from jaxnmt.run.directory import RunDirectory
from jaxnmt.run.metrics_log import read_metrics
from nmtcore.model.directory import load_model
from tests.support.builders import prepare_run, write_pairs

FORMAT_1_DIRECTORY = Path(__file__).with_name("format_1")
EXPECTED = json.loads((FORMAT_1_DIRECTORY / "expected.json").read_bytes())


@pytest.fixture
def run_directory(tmp_path):
    return shutil.copytree(FORMAT_1_DIRECTORY / "run", tmp_path / "run")


def bump_format_version(content):
    return json.dumps(json.loads(content) | {"format_version": 2})


@pytest.mark.parametrize(
    ("load", "name"), [(jaxnmt.load, "run/model"), (torchnmt.load, "run/model"), (torchnmt.load, "model.pt")]
)
def test_translation_and_score_are_unchanged(load, name):
    (result,) = load(FORMAT_1_DIRECTORY / name).translate([EXPECTED["source"]], beam=2)
    assert result.text == EXPECTED["text"]
    assert result.score == pytest.approx(EXPECTED["score"], abs=1e-4)


def test_stored_probe_passes_the_parity_check(command, tmp_path):
    result = command("torchnmt", "export", FORMAT_1_DIRECTORY / "run/model", "--out", tmp_path / "model.pt")
    assert "Parity with JAX holds" in result.assert_success().err


def test_checkpoint_converts_and_resumes(command, run_directory, tmp_path):
    command("jaxnmt", "convert", run_directory, "--out", tmp_path / "model").assert_success()
    expected_weights = load_model(run_directory / "model").weights
    np.testing.assert_equal(load_model(tmp_path / "model").weights, expected_weights)
    result = command("jaxnmt", "train", "--out", run_directory, "train.steps=6").assert_success()
    assert "Resuming from step 4" in result.err
    assert read_metrics(run_directory / "metrics.jsonl")[-1]["step"] == 6


@pytest.mark.parametrize("name", ["run.json", "checkpoints/4/progress/metadata"])
def test_run_or_checkpoint_with_newer_format_is_rejected(command, run_directory, name):
    path = run_directory / name
    path.write_text(bump_format_version(path.read_bytes()))
    for arguments in (
        ["train", "--out", run_directory],
        ["convert", run_directory, "--out", run_directory / "other"],
    ):
        command("jaxnmt", *arguments).assert_usage_error("format version 2", "upgrade jaxnmt")


def test_export_with_newer_format_is_rejected(command, tmp_path):
    export_path = tmp_path / "new.pt"
    with (
        zipfile.ZipFile(FORMAT_1_DIRECTORY / "model.pt") as old_archive,
        zipfile.ZipFile(export_path, "w") as new_archive,
    ):
        for name in old_archive.namelist():
            content = old_archive.read(name)
            if name.endswith("extra/config.json"):
                content = bump_format_version(content)
            new_archive.writestr(name, content)
    command("torchnmt", "translate", export_path).assert_usage_error("format version 2", "upgrade jaxnmt")


def test_run_with_non_canonical_language_codes_resumes(tmp_path):
    """The first release stored and hashed a code such as `deu` without normalising it."""
    paths = write_pairs(tmp_path, generate_demo_splits()["train"][:50], languages=("eng", "deu"))
    config, _, data = prepare_run(tmp_path / "run", paths)
    record_path = tmp_path / "run/run.json"
    direction = ["eng", "deu"]
    record = json.loads(record_path.read_bytes()) | {"directions": [direction]}
    hash_input = json.dumps([(direction, data.texts.corpora[0].sha256, False)])
    record["sha256"]["training corpus"] = hashlib.sha256(hash_input.encode()).hexdigest()
    record_path.write_text(json.dumps(record))
    (tmp_path / "run/checkpoints/4").mkdir(parents=True)
    for _ in range(2):
        RunDirectory(tmp_path / "run").start_or_resume(config, data.texts)
    assert json.loads(record_path.read_bytes())["directions"] == [["en", "de"]]
