"""Run the commands of the README and the tutorial verbatim, on a synthetic corpus with tiny models."""

import contextlib
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from jaxnmt.data.demo_grammar import generate_demo_splits
from parity_tests.checkpoints import build_t5
from tests.support.builders import TINY_RUN, write_pairs
from tests.support.processes import ROOT, find_free_port

PAIRS = generate_demo_splits()["train"][:100]
TRAIN_OVERRIDES = ["train.steps=4", "train.batch_tokens=256", "train.consistency=0", "optimizer.name=adamw"]
MODEL_OVERRIDES = [override for override in TINY_RUN if override.startswith(("model.", "tokenizer."))]


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """Change to a directory with the input files that the documentation's commands name."""
    write_pairs(tmp_path, PAIRS)
    write_pairs(tmp_path, generate_demo_splits()["test"][:5], "test")
    format_tuv = '<tuv xml:lang="{}"><seg>{}</seg></tuv>'.format
    units = "".join(
        f"<tu>{format_tuv('en', source)}{format_tuv('de', target)}{format_tuv('fr', target)}</tu>"
        for source, target in PAIRS
    )
    (tmp_path / "memory.tmx").write_text(f'<tmx version="1.4"><body>{units}</body></tmx>', encoding="utf-8")
    (tmp_path / "google-t5/t5-small").mkdir(parents=True)  # A local directory takes precedence over the Hub.
    build_t5(tmp_path / "google-t5/t5-small")
    monkeypatch.chdir(tmp_path)


def add_tiny_overrides(argv):
    """Shrink a `train` command to a tiny model and corpus. Other commands are returned unchanged."""
    is_resume = len(argv) == 4  # jaxnmt train --out RUN
    if argv[1] != "train" or is_resume:
        return argv
    corpus_options = ["--source", "train.en", "--target", "train.de"] if "--config" in argv else []
    model_overrides = [] if "--init" in argv else MODEL_OVERRIDES
    return [*argv, *corpus_options, *TRAIN_OVERRIDES, *model_overrides]


@contextlib.contextmanager
def start_process(program, *arguments):
    command = [Path(sys.executable).with_name(program), *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def run_code_blocks(page, command):
    """Run the sh and python blocks of `page`, and return the number of shell commands that ran."""
    text = (ROOT / page).read_text(encoding="utf-8").replace("python scripts/train_jax.py", "jaxnmt train")
    text = text.replace(":7000", f":{find_free_port()}")
    command_count = 0
    hosts = []
    with contextlib.ExitStack() as exit_stack:
        for language, block in re.findall(r"```(sh|python)\n(.*?)```", text, re.DOTALL):
            if language == "python":
                exec(block, {})
                continue
            for line in block.splitlines():
                echo_command, _, line = line.rpartition(" | ")
                argv = shlex.split(line.removesuffix("&"), comments=True)
                if argv[0] in ("make", "source"):  # These install the project, which CI does separately.
                    continue
                command_count += 1
                if argv[1] == "serve":
                    server = exit_stack.enter_context(start_process(*argv, "--port", "0"))
                    startup_message = next(
                        message for message in server.stderr if message.startswith("Serving on")
                    )
                    address = startup_message.split()[-1]
                elif argv[0] == "curl":
                    curl_argv = [argument.replace("localhost:5000", address) for argument in argv]
                    assert "translatedText" in subprocess.check_output(curl_argv, text=True)
                elif "--hosts" in argv:
                    hosts.append(exit_stack.enter_context(start_process(*add_tiny_overrides(argv))))
                    while hosts and not line.endswith("&"):  # The foreground host, then the background ones.
                        host = hosts.pop()
                        _, stderr = host.communicate(timeout=240)
                        assert host.returncode == 0, stderr
                else:
                    stdin = " ".join(shlex.split(echo_command)[1:]).encode()
                    command(*add_tiny_overrides(argv), stdin=stdin).assert_success()
    assert not hosts, "a background host was started without a foreground host"
    return command_count


def test_readme_commands_succeed(working_directory, command):
    assert run_code_blocks("README.md", command) >= 8
    for run_name in ("quick", "mine", "memory", "adapted"):
        assert Path(f"runs/{run_name}/model/config.json").exists()


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_tutorial_commands_succeed(working_directory, command):
    assert run_code_blocks("docs/tutorial.md", command) >= 14
    for path in ("memory.pt", "domain.pt", "runs/two/model"):
        assert Path(path).exists()
