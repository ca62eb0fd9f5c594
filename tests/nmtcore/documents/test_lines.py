"""How `translate` and `evaluate` batch their lines and report warnings."""

import json
import os
import sys
import threading

import pytest

from nmtcore.cli import commands
from nmtcore.cli.app import create_cli_app, run_app
from nmtcore.inference.translator import Translator
from nmtcore.languages import Direction
from tests.support.copy_translator import create_copy_translator
from tests.support.processes import ROOT, wait_until

MODEL_DIRECTORY = ROOT / "tests/format_1/run/model"


def run_with_translator(translator, *arguments):
    app = create_cli_app("")
    commands.add_shared_commands(app, lambda path: translator)
    with pytest.raises(SystemExit) as exit_info:
        run_app(app, list(map(str, arguments)))
    return exit_info.value.code


@pytest.fixture
def pipe_writer(monkeypatch):
    """The write end of a pipe that is stdin."""
    read_end, write_end = os.pipe()
    with os.fdopen(read_end) as stdin, os.fdopen(write_end, "wb", 0) as writer:
        monkeypatch.setattr(sys, "stdin", stdin)
        yield writer


def test_line_from_open_pipe_is_translated_before_eof(pipe_writer, monkeypatch, tmp_path):
    output = tmp_path / "stdout"
    thread = threading.Thread(
        target=run_with_translator, args=(create_copy_translator(reverse=True), "translate", "model")
    )
    with output.open("w") as stdout:
        monkeypatch.setattr(sys, "stdout", stdout)
        thread.start()
        try:
            pipe_writer.write(b"the dog\nthe")
            wait_until(lambda: output.read_text() == "dog the\n", timeout=20)
            pipe_writer.write(b" cat\n")
            wait_until(lambda: output.read_text() == "dog the\ncat the\n", timeout=20)
        finally:
            pipe_writer.close()
            thread.join()


def test_lines_buffered_in_pipe_are_batched(pipe_writer):
    translator = create_copy_translator()
    pipe_writer.write(b"the dog\nthe cat\nthe cow\na dog\n")
    pipe_writer.close()
    assert run_with_translator(translator, "translate", "model") == 0
    assert list(map(len, translator.engine.batches)) == [4]


def test_warnings_are_written_to_json_and_stderr(command, tmp_path):
    (input_path := tmp_path / "text").write_text("\nA dog.\n")
    length_options = ["--max-length-ratio", 0, "--max-length-extra", 2]
    translate_result = command(
        "torchnmt", "translate", MODEL_DIRECTORY, "--input", input_path, "--json", *length_options
    ).assert_success()
    assert [json.loads(line)["warnings"] for line in translate_result.out.splitlines()] == [[], ["truncated"]]
    evaluate_result = command(
        "torchnmt",
        "evaluate",
        MODEL_DIRECTORY,
        "--source",
        input_path,
        "--reference",
        input_path,
        *length_options,
    )
    for result in (translate_result, evaluate_result):
        assert "Warning: line 2: the translation reached its length cap" in result.err


def test_source_lang_selects_glossary_column(tmp_path, capsys):
    copy_translator = create_copy_translator()
    metadata = copy_translator.metadata.model_copy(
        update={"directions": (Direction("en", "de"), Direction("fr", "de"))}
    )
    translator = Translator(copy_translator.engine, metadata, copy_translator.tokenizer)
    (tmp_path / "terms.csv").write_text("en,fr,de\ndog,chien,Hund\n")
    (tmp_path / "text").write_text("chien\n")
    arguments = ["translate", "model", "--input", tmp_path / "text", "--glossary", tmp_path / "terms.csv"]
    outputs = {}
    for language in ("en", "fr"):
        assert run_with_translator(translator, *arguments, "--source-lang", language) == 0
        outputs[language] = capsys.readouterr().out
    assert outputs == {"en": "chien\n", "fr": "Hund\n"}
