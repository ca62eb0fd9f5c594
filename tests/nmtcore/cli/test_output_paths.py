"""Validation of output paths, and atomic replacement of outputs."""

import errno
import os
import shutil
import stat
import sys
from pathlib import Path

import pytest

import torchnmt.cli
from nmtcore.model.directory import Model, load_model, save_model
from nmtcore.system import atomic
from tests.support.processes import ROOT

FORMAT_1_DIRECTORY = ROOT / "tests/format_1"


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    """The working directory, with a run, a separate model directory, an export and a text."""
    shutil.copytree(FORMAT_1_DIRECTORY, tmp_path, dirs_exist_ok=True)
    shutil.copytree(FORMAT_1_DIRECTORY / "run/model", tmp_path / "model")
    (tmp_path / "text.en").write_text("The dog sees the cat.\n")
    monkeypatch.chdir(tmp_path)


def read_tree(directory="."):
    return {path: path.is_file() and path.read_bytes() for path in Path(directory).rglob("*")}


def assert_rejected_without_writes(command, arguments, *causes):
    """Assert that the command is a usage error that names `causes` and modifies no file."""
    original_tree = read_tree()
    command(*arguments.split(), stdin=b"A dog.\n").assert_usage_error(*causes)
    assert read_tree() == original_tree


def translate_with_streams(monkeypatch, *arguments, **streams):
    """Run `torchnmt translate` with `streams` as sys.stdin or sys.stdout, and return the exit status."""
    with monkeypatch.context() as patch, pytest.raises(SystemExit) as exit_info:
        for name, stream in streams.items():
            patch.setattr(sys, name, stream)
        torchnmt.cli.main(["translate", "model", *arguments])
    return exit_info.value.code


@pytest.mark.parametrize(
    "arguments",
    [
        "translate model --output model/model.safetensors",
        "translate model.pt --output model/config.json",
        "translate model.pt --output run/model/probe.safetensors",
        "translate model --output run/checkpoints/4/params/new.txt",
        "attention model dog --out run/curve.png",
        "export model --out run/run.json",
        "export model --out run/model/tokenizer.model",
        "shortlist model text.en --out run/model",
        "shortlist model text.en --out run/checkpoints/8",
    ],
)
def test_output_never_replaces_a_file_of_a_model_or_run(command, arguments):
    assert_rejected_without_writes(command, f"torchnmt {arguments}", "part of the", arguments.split()[-1])


def test_every_run_file_is_reserved(command):
    for path in filter(Path.is_file, Path("run").rglob("*")):
        command("torchnmt", "translate", "model.pt", "--output", path).assert_usage_error("part of the")


def test_output_never_replaces_a_file_of_a_study(command):
    Path("study").mkdir()
    Path("study/study.json").write_text('{"format_version": 1}')
    assert_rejected_without_writes(
        command, "torchnmt translate model --output study/study.db", "part of the study"
    )
    assert_rejected_without_writes(command, "jaxnmt train --out study train.steps=0", "holds a study")


@pytest.mark.parametrize("create_link", [os.symlink, os.link])
def test_links_to_inputs_are_rejected(command, create_link):
    create_link("text.en", "text.link")
    create_link("model/model.safetensors", "weights.png")
    assert_rejected_without_writes(
        command, "torchnmt translate model --input text.en --output text.link", "input file"
    )
    assert_rejected_without_writes(command, "torchnmt attention model dog --out weights.png", "model")


def test_output_never_replaces_redirected_stdin(monkeypatch, capsys):
    with Path("text.en").open() as stdin:
        assert translate_with_streams(monkeypatch, "--output", "text.en", stdin=stdin) == 2
    assert "is the input file" in capsys.readouterr().err
    assert Path("text.en").read_text() == "The dog sees the cat.\n"


def test_stdout_is_never_appended_to_the_input(monkeypatch):
    with Path("text.en").open("a") as stdout:
        assert translate_with_streams(monkeypatch, "--input", "text.en", stdout=stdout) == 2
    assert Path("text.en").read_text() == "The dog sees the cat.\n"


@pytest.mark.parametrize("template", ["/dev/fd/{}", "/proc/self/fd/{}", "symlink"])
def test_file_descriptor_keeps_append_mode(command, template):
    Path("log").write_text("existing\n")
    expected = command("torchnmt", "translate", "model", "--input", "text.en").out
    with Path("log").open("a") as log:
        Path("symlink").symlink_to(f"/proc/self/fd/{log.fileno()}")  # as /dev/stdout is
        output = template.format(log.fileno())
        command("torchnmt", "translate", "model", "--input", "text.en", "--output", output).assert_success()
    assert Path("log").read_text() == "existing\n" + expected


def test_only_an_export_replaces_an_export(command):
    assert_rejected_without_writes(
        command, "torchnmt export model --out text.en", "text.en exists and is not an export"
    )
    assert_rejected_without_writes(
        command, "torchnmt translate model --output model.pt", "is an exported model"
    )


def test_reruns_replace_previous_outputs(command):
    Path("run/test.de").write_text("stale output\n")
    command(
        "torchnmt", "translate", "model", "--input", "text.en", "--output", "run/test.de"
    ).assert_success()
    assert "stale output" not in Path("run/test.de").read_text()
    command("torchnmt", "shortlist", "run/model", "text.en", "--out", "run/model").assert_success()
    Path("run/model/model.pt").write_bytes(Path("model.pt").read_bytes()[:1000])
    command("torchnmt", "export", "run/model", "--out", "run/model/model.pt").assert_success()
    assert torchnmt.load("run/model/model.pt").metadata.model.shortlist


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("train --out model train.steps=0", "holds a model directory"),
        ("train --out run/store/new train.steps=0", "part of the run"),
        ("train --out run --init run/model", "would replace its input"),
        ("distill --out run --teacher run/model", "would replace its input"),
        ("tune --out run", "holds a run"),
        ("convert run --out run/checkpoints/8", "part of the run"),
        ("import model --out model", "a file of the checkpoint"),
        ("import missing --out text.en/model", "text.en is not a directory"),
    ],
)
def test_directory_outputs_are_checked_before_any_work(command, arguments, cause):
    assert_rejected_without_writes(command, f"jaxnmt {arguments}", cause)


@pytest.mark.parametrize(
    "arguments",
    [
        "jaxnmt train train.steps=0 --out gs://bucket/run",
        "jaxnmt tune --out gs://bucket/study",
        "jaxnmt train --corpus s3://bucket/memory.tmx",
        "jaxnmt inspect s3://bucket/memory.tmx",
        "jaxnmt convert run --out s3://bucket/model",
        "torchnmt translate model --output gs://bucket/text.de",
        "torchnmt translate gs://bucket/model",
        "torchnmt export model --out s3://bucket/model.pt",
    ],
)
def test_url_paths_are_rejected(command, arguments):
    assert_rejected_without_writes(command, arguments, f"{arguments.split()[-1]} is a URL")


@pytest.mark.parametrize("out", [".", "../private"])
def test_existing_directory_keeps_inode_and_mode(command, monkeypatch, out):
    Path("private").mkdir(0o700)
    stat_before = Path("private").stat()
    monkeypatch.chdir("private")
    for _ in range(2):
        command("torchnmt", "shortlist", "../model", "../text.en", "--out", out).assert_success()
        stat_after = Path("../private").stat()
        assert (stat_after.st_ino, stat_after.st_mode) == (stat_before.st_ino, stat_before.st_mode)
        assert {path.name for path in Path().iterdir()} == {path.name for path in Path("../model").iterdir()}


def test_file_mode_0600_is_preserved_during_and_after_replacement():
    for name in ("text.en", "model/model.safetensors"):
        Path(name).chmod(0o600)
    with atomic.create_file_atomically(Path("text.en")) as temporary_path:
        temporary_path.write_text("secret")
        assert stat.S_IMODE(temporary_path.stat().st_mode) == 0o600
    save_model(load_model(Path("model")), Path("model"))
    for name in ("text.en", "model/model.safetensors"):
        assert stat.S_IMODE(Path(name).stat().st_mode) == 0o600


def test_save_interrupted_at_any_step_leaves_old_or_new_model(monkeypatch):
    old_model = load_model(Path("model"))
    new_model = load_model(Path("model"))
    new_model.weights["embeddings.target"] += 1
    new_model = Model(
        new_model.metadata.model_copy(update={"directions": (("en", "fr"),)}),
        new_model.tokenizer,
        new_model.weights,
    )
    snapshots = []

    def wrap_with_snapshot(operation):
        def run_operation(*args, **kwargs):
            snapshots.append(Path(f"killed{len(snapshots)}"))
            shutil.copytree("model", snapshots[-1])
            return operation(*args, **kwargs)

        return run_operation

    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "unlink", "rmdir"):
            patch.setattr(os, name, wrap_with_snapshot(getattr(os, name)))
        save_model(new_model, Path("model"))
    targets = set()
    for snapshot in snapshots:
        actual = load_model(snapshot)
        targets.add(target := actual.metadata.directions[0].target)
        expected = new_model if target == "fr" else old_model
        assert (actual.weights["embeddings.target"] == expected.weights["embeddings.target"]).all()
        assert expected is old_model or not (snapshot / "probe.safetensors").exists()
        save_model(new_model, snapshot)
    assert targets == {"de", "fr"}


@pytest.mark.parametrize(
    "arguments", ["translate model --output text.en", "shortlist model text.en --out model"]
)
def test_disk_full_error_names_output_and_preserves_contents(command, monkeypatch, arguments):
    def fail_fsync(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fail_fsync)
    assert_rejected_without_writes(
        command, f"torchnmt {arguments}", f"write {arguments.split()[-1]}:", "free disk space"
    )


def test_disk_full_on_stdout_is_reported(monkeypatch, capsys):
    with Path("/dev/full").open("w") as stdout:
        assert translate_with_streams(monkeypatch, "--input", "text.en", stdout=stdout) == 2
    assert "cannot write stdout: No space left on device; free disk space" in capsys.readouterr().err
