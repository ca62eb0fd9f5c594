"""The commands that `jaxnmt` and `torchnmt` share."""

import json
import sys

import pytest

from jaxnmt.data.demo_grammar import SHOWCASE
from nmtcore.documents import lines

SOURCE_TEXT, TARGET_TEXT = SHOWCASE[0]


@pytest.fixture(params=["jaxnmt", "torchnmt"])
def program(request):
    return request.param


def test_translate_writes_one_line_per_input_line(command, program, demo_model):
    result = command(
        program, "translate", demo_model, stdin=f"\ufeff{SOURCE_TEXT}\r\n\n \n{SOURCE_TEXT}".encode()
    ).assert_success()
    assert result.out == f"{TARGET_TEXT}\n\n\n{TARGET_TEXT}\n"


def test_files_are_translated_in_chunks(command, demo_export, tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "CHUNK_LINES", 2)
    (tmp_path / "in").write_text(f"{SOURCE_TEXT}\n\n" * 3)
    command(
        "torchnmt", "translate", demo_export, "--input", tmp_path / "in", "--output", tmp_path / "out"
    ).assert_success()
    assert (tmp_path / "out").read_text() == f"{TARGET_TEXT}\n\n" * 3


def test_output_never_overwrites_model_file(command, demo_export, tmp_path):
    (model := tmp_path / "model.pt").write_bytes(demo_export.read_bytes())
    command("torchnmt", "translate", model, "--output", model, stdin=b"dog").assert_usage_error(
        "is the model file"
    )
    assert model.read_bytes() == demo_export.read_bytes()


def test_invalid_input_reports_line_number_and_preserves_output(command, demo_export, tmp_path):
    (tmp_path / "out").write_text("old")
    for line, cause in ((b"\xff", "not UTF-8"), (b"dog " * 6000, "6,001 tokens")):
        result = command(
            "torchnmt",
            "translate",
            demo_export,
            "--format=raw",
            "--output",
            tmp_path / "out",
            stdin=b"a\n" + line,
        )
        result.assert_usage_error("stdin, line 2", cause)
    command(
        "torchnmt", "translate", demo_export, "--input", tmp_path / "out", "--output", tmp_path / "out"
    ).assert_usage_error("lost")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_n_best_is_written_as_one_json_line(command, demo_export):
    result = json.loads(
        command("torchnmt", "translate", demo_export, "--n-best", 3, stdin=SOURCE_TEXT.encode()).out
    )
    assert (result["text"], len(result["alternatives"])) == (TARGET_TEXT, 2)


def test_truncated_translation_logs_warning(command, demo_export):
    options = ["--max-length-ratio", 0, "--max-length-extra", 2]
    result = command("torchnmt", "translate", demo_export, *options, stdin=b"\nA dog.")
    assert "line 2: the translation reached its length cap" in result.err


def test_evaluate_reports_metrics_and_score_prefers_correct_target(command, program, demo_model, tmp_path):
    (tmp_path / "source").write_text(f"{SOURCE_TEXT}\n{SOURCE_TEXT}\n")
    (tmp_path / "reference").write_text(f"{TARGET_TEXT}\nDie Kuh ruft ein Pferd.\n")
    arguments = [
        program,
        "evaluate",
        demo_model,
        "--source",
        tmp_path / "source",
        "--reference",
        tmp_path / "reference",
    ]
    report = json.loads(command(*arguments, "--json").assert_success().out)
    assert 30 < report["bleu"] < 70 and 30 < report["chrf"] < 70
    assert f"BLEU {report['bleu']:.2f} ± " in command(*arguments).out
    score_result = command(
        program, "score", demo_model, "--source", tmp_path / "source", "--target", tmp_path / "reference"
    )
    correct_score, incorrect_score = map(float, score_result.out.split())
    assert incorrect_score < -1 < correct_score


def test_shortlist_restricts_generated_tokens(command, demo_model, tmp_path):
    (tmp_path / "text.de").write_text(TARGET_TEXT + "\n")
    command(
        "torchnmt", "shortlist", demo_model, tmp_path / "text.de", "--out", tmp_path / "model"
    ).assert_success()
    export_result = command(
        "torchnmt", "export", tmp_path / "model", "--out", tmp_path / "m.pt", "--int8"
    ).assert_success()
    assert "Parity with JAX holds" in export_result.err
    stdin = f"{SOURCE_TEXT}\n{SHOWCASE[2][0]}\n".encode()
    shortlisted_lines = command("torchnmt", "translate", tmp_path / "m.pt", stdin=stdin).out.splitlines()
    assert shortlisted_lines[0] == TARGET_TEXT and "Pferde" not in shortlisted_lines[1]
    assert "Pferde" in command("torchnmt", "translate", tmp_path / "m.pt", "--no-shortlist", stdin=stdin).out


def test_usage_errors_exit_with_status_2(command, program, demo_run, tmp_path):
    command(program, "translate", tmp_path / "missing_model").assert_usage_error(
        "no model at", "missing_model"
    )
    command(program, "translate", demo_run).assert_usage_error("did you mean", demo_run / "model")
    command(
        program, "translate", demo_run / "model", "--input", tmp_path / "missing_input"
    ).assert_usage_error("missing_input", "No such file")
    command(program, "translate", demo_run / "model", "--beam", 0).assert_usage_error("beam")
    command(program, "translate", demo_run / "curve.png").assert_usage_error("curve.png", "model directory")


@pytest.mark.parametrize("subdirectory", ["", "model"])
def test_unfinished_run_error_suggests_convert(command, demo_run, tmp_path, subdirectory):
    (tmp_path / "run.json").write_bytes((demo_run / "run.json").read_bytes())
    command("torchnmt", "translate", tmp_path / subdirectory).assert_usage_error(
        f"jaxnmt convert {tmp_path} "
    )


def test_missing_extra_is_reported_and_creates_no_files(command, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    command("jaxnmt", "train", "--config", "wmt14_base", "--out", tmp_path / "run").assert_usage_error(
        "[tfds]"
    )
    assert not list(tmp_path.iterdir())


def test_train_usage_errors_create_no_files(command, tmp_path):
    command("jaxnmt", "train", "--out", tmp_path / "run", "train.step=3").assert_usage_error(
        "did you mean 'train.steps'"
    )
    command("jaxnmt", "train", "--out", tmp_path / "run", "--source", "a.en").assert_usage_error(
        "source and target go together"
    )
    assert not list(tmp_path.iterdir())
