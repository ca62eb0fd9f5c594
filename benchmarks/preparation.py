"""Time the preparation of synthetic corpora of 1 and 10 million pairs, with SentencePiece as the baseline.

    python -m benchmarks.preparation [PAIRS ...]

This needs about 7 GB in the temporary directory, and Linux's /proc. Run it on an idle machine.
"""

import concurrent.futures
import itertools
import multiprocessing
import re
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import sentencepiece

from jaxnmt.data.loader import DataLoader, LoaderPosition
from jaxnmt.data.packing import BatchPacker
from jaxnmt.data.preparation import learn_tokenizer
from jaxnmt.run.directory import RunDirectory
from jaxnmt.run.setup import resolve_config_and_texts
from nmtcore.system.allocator import configure_allocator

ALPHABETS = {"en": "etaoinshrdlcumwfgypb", "de": "enisratdhulcgmobwfäü"}
WORD_COUNT = 200_000
PHRASE_COUNT = 100_000
CHUNK_SIZE = 100_000


def generate_corpus(directory: Path, pair_count: int) -> None:
    """Write train.en and train.de. A sentence is two random phrases: 18 Zipf-distributed words on average."""
    for language, alphabet in ALPHABETS.items():
        rng = np.random.default_rng(0)  # One seed for both languages aligns their words and sentences.
        letter_indices = (rng.random((WORD_COUNT, 12)) ** 2 * len(alphabet)).astype(int)
        spellings = np.array(list(alphabet))[letter_indices].tolist()
        words = ["".join(letters[: 2 + int(np.log1p(rank) * 0.7)]) for rank, letters in enumerate(spellings)]
        word_ranks = (WORD_COUNT ** rng.random((PHRASE_COUNT, 15))).astype(int).tolist()
        phrases = [
            " ".join(words[rank] for rank in ranks[: 3 + index % 13])
            for index, ranks in enumerate(word_ranks)
        ]
        with (directory / f"train.{language}").open("w", encoding="utf-8") as file:
            for _ in range(pair_count // CHUNK_SIZE):
                phrase_indices = rng.integers(PHRASE_COUNT, size=(CHUNK_SIZE, 2)).tolist()
                file.writelines(f"{phrases[first]}, {phrases[second]}.\n" for first, second in phrase_indices)


def time_preparation(directory: Path) -> dict[str, float]:
    """Return the seconds for each stage that `jaxnmt train` runs before its first step."""
    configure_allocator()  # As the command line does.
    run = RunDirectory(directory / "run")
    paths = {"source": directory / "train.en", "target": directory / "train.de"}
    timestamps = [time.perf_counter()]
    config, texts = resolve_config_and_texts("large", {"data": paths}, run.cache)
    timestamps.append(time.perf_counter())
    tokenizer = learn_tokenizer(texts, config, run.cache)
    timestamps.append(time.perf_counter())
    data = run.start_or_resume(config, texts)
    timestamps.append(time.perf_counter())
    loader = DataLoader(data, tokenizer, config, BatchPacker(0, config.train.batch_tokens))
    next(loader.iterate_batches(LoaderPosition()))
    timestamps.append(time.perf_counter())
    stages = ("read", "tokenizer", "encode and filter", "first batch")
    return dict(zip(stages, np.diff(timestamps), strict=True))


def time_sentencepiece(directory: Path) -> dict[str, float]:
    """Return the seconds per million in-memory pairs of `encode`, on all cores, at its best batch size."""
    processor = sentencepiece.SentencePieceProcessor(str(directory / "run/tokenizer.model"))
    lines = []
    for language in ALPHABETS:
        with (directory / f"train.{language}").open(encoding="utf-8") as file:
            lines += [line[:-1] for line in itertools.islice(file, 250_000)]
    durations = []
    for batch_size in (1000, 10_000, 100_000):
        start_time = time.perf_counter()
        for offset in range(0, len(lines), batch_size):
            processor.encode(lines[offset : offset + batch_size])
        durations.append((time.perf_counter() - start_time) * 2e6 / len(lines))
    return {"encode": min(durations)}


def run_in_subprocess(
    function: Callable[[Path], dict[str, float]], directory: Path
) -> tuple[dict[str, float], float]:
    """Return `function(directory)`, and the subprocess's peak anonymous memory in MiB."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        future = pool.submit(function, directory)
        (process,) = multiprocessing.active_children()
        peak_kib = 0
        while not concurrent.futures.wait([future], 0.2).done:
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak_kib = max(peak_kib, int(re.findall(r"RssAnon:\s+(\d+)", status)[0]))
        return future.result(), peak_kib / 1024


def measure_preparation(directory: Path, pair_count: int) -> None:
    generate_corpus(directory, pair_count)
    cold_seconds, peak_mib = run_in_subprocess(time_preparation, directory)
    cached_seconds, _ = run_in_subprocess(time_preparation, directory)
    baseline_seconds, _ = run_in_subprocess(time_sentencepiece, directory)
    pipeline_seconds = cold_seconds["read"] + cold_seconds["encode and filter"]
    relative_speed = baseline_seconds["encode"] * pair_count / 1e6 / pipeline_seconds
    stages = ", ".join(f"{stage} {seconds:.1f}" for stage, seconds in cold_seconds.items())
    print(
        f"{pair_count:,} pairs: {sum(cold_seconds.values()):.1f} s ({stages}), {peak_mib:,.0f} MiB; "
        f"reading, encoding and filtering run at {relative_speed:.0%} of SentencePiece's speed "
        f"({baseline_seconds['encode']:.1f} s per million); cached: {sum(cached_seconds.values()):.1f} s",
        flush=True,
    )


if __name__ == "__main__":
    for argument in sys.argv[1:] or ["1000000", "10000000"]:
        with tempfile.TemporaryDirectory() as temporary_directory:
            measure_preparation(Path(temporary_directory), int(argument))
