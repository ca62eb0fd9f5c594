"""Train Eole on the token ids of a jaxnmt run. Eole is installed in a separate virtual environment."""

import contextlib
import dataclasses
import os
import re
import signal
import subprocess
import time
from collections.abc import Generator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import yaml

from jaxnmt.config.overrides import ConfigDict, merge_configs
from jaxnmt.data.token_store import TokenSequences
from jaxnmt.run.directory import RunDirectory
from jaxnmt.run.setup import load_prepared_run

EOLE_EXECUTABLE = Path(os.environ.get("EOLE", ".venv-eole/bin/eole")).absolute()
# The glibc settings that `nmtcore.system.allocator` applies to `jaxnmt train`.
_MALLOC_ENVIRONMENT = {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**30)}
_PROGRESS_PATTERN = re.compile(r"Step +(\d+)/.*?\d+/ *(\d+) tok/s")


class ProgressReport(NamedTuple):
    step: int
    elapsed_seconds: float  # Since the process started.
    tokens_per_second: int  # Target tokens, excluding padding.


def _write_ids(path: Path, sequences: list[list[int]]) -> None:
    """Write token ids as words, so that Eole skips tokenisation. EOS is dropped because Eole appends it."""
    path.write_text("".join(" ".join(map(str, ids[:-1])) + "\n" for ids in sequences))


def _convert_to_lists(sequences: TokenSequences) -> list[list[int]]:
    return [ids.tolist() for ids in np.split(sequences.gather_ids(), sequences.lengths.cumsum()[:-1])]


@dataclasses.dataclass
class EoleRun:
    jaxnmt_run: RunDirectory  # Supplies the corpus, the tokenizer and the architecture.
    directory: Path
    overrides: ConfigDict  # Merged into Eole's config.

    def _write_inputs(self) -> Path:
        """Write the corpus, the vocabulary and the config, and return the config's path."""
        config, data = load_prepared_run(self.jaxnmt_run)
        _, tokenizer = self.jaxnmt_run.load_metadata()
        pairs = data.tokens.select(
            np.concatenate([data.get_pair_indices(corpus) for corpus in data.texts.training])
        )
        self.directory.mkdir(parents=True, exist_ok=True)
        _write_ids(self.directory / "source", _convert_to_lists(pairs.source))
        _write_ids(self.directory / "target", _convert_to_lists(pairs.target))
        token_ids = range(4, tokenizer.vocabulary.target_size)  # Eole adds the four special tokens.
        (self.directory / "vocabulary").write_text("".join(f"{token_id}\t1\n" for token_id in token_ids))
        settings = {
            "seed": 1,
            "src_vocab": "vocabulary",
            "src_vocab_size": tokenizer.vocabulary.target_size,  # The default truncates to 32,768.
            "tgt_vocab_size": tokenizer.vocabulary.target_size,
            "share_vocab": True,
            "data": {"corpus_1": {"path_src": "source", "path_tgt": "target"}},
            "model": {
                "architecture": "transformer",
                "hidden_size": config.model.width,
                "transformer_ff": config.model.feed_forward_width,
                "heads": config.model.heads,
                "encoder": {"layers": config.model.encoder_layers},
                "decoder": {"layers": config.model.decoder_layers},
                "embeddings": {
                    "word_vec_size": config.model.width,
                    "position_encoding_type": "SinusoidalInterleaved",
                },
                "share_embeddings": True,
                "share_decoder_embeddings": True,
            },
            "training": {
                "model_path": "model",
                "batch_type": "tokens",
                "normalization": "tokens",
                "batch_size": config.train.batch_tokens,
                "bucket_size": len(pairs),
                "num_workers": 0,
                "optim": "adamw",
                "adam_beta2": 0.98,
                "learning_rate": 1e-3,
                "decay_method": "cosine",
                "warmup_steps": 200,
                "max_grad_norm": 1,
                "param_init_method": "xavier_uniform",
                "label_smoothing": config.train.label_smoothing,
                "dropout": [config.model.dropout],
                "attention_dropout": [config.model.attention_dropout],
                "log_attention_entropy": False,
                "self_attn_backend": "pytorch",
                "compute_dtype": "fp32",
            },
        }
        path = self.directory / "config.yaml"
        path.write_text(yaml.safe_dump(merge_configs(settings, self.overrides)))
        return path

    def train(self) -> Generator[ProgressReport, None, None]:
        """Yield Eole's progress reports. Closing the generator kills the training."""
        command = [EOLE_EXECUTABLE, "train", "--config", self._write_inputs().absolute()]
        log_lines = []
        start_time = time.perf_counter()
        with subprocess.Popen(
            command,
            cwd=self.directory,
            env=os.environ | _MALLOC_ENVIRONMENT,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        ) as process:
            try:
                for line in process.stderr or ():
                    log_lines.append(line)
                    if match := _PROGRESS_PATTERN.search(line):
                        yield ProgressReport(int(match[1]), time.perf_counter() - start_time, int(match[2]))
                if process.wait():
                    raise RuntimeError("".join(log_lines[-30:]))
            finally:
                (self.directory / "log").write_text("".join(log_lines))
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)

    def translate(self, step: int, sources: list[str], beam: int) -> list[str]:
        """Translate `sources` with the checkpoint of `step`."""
        _, tokenizer = self.jaxnmt_run.load_metadata()
        _write_ids(self.directory / "input", tokenizer.encode_source(sources))
        options = ["--src", "input", "--output", "output", "--beam_size", str(beam), "--batch_size", "64"]
        options += ["--max_length", "100", "--compute_dtype", "fp32", "--self_attn_backend", "pytorch"]
        command = [EOLE_EXECUTABLE, "predict", "--model_path", f"model/step_{step}", *options]
        subprocess.run(command, cwd=self.directory, check=True, capture_output=True)
        lines = (self.directory / "output").read_text().splitlines()
        return [tokenizer.decode([int(word) for word in line.split() if word.isdecimal()]) for line in lines]
