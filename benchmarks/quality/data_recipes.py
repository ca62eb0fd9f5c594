"""Train `multi30k_quick` with three seeds, with each augmentation, and as one model for German and French.

    python -m benchmarks.quality.data_recipes [DIRECTORY [RUN ...]]

Each core trains one run at a time. Finished runs in DIRECTORY are reused. Nothing is timed.
"""

import concurrent.futures
import os
import queue
import subprocess
import sys
from pathlib import Path

from sacrebleu import sentence_chrf

import torchnmt
from benchmarks.support.corpora import read_dataset
from benchmarks.whole_path import BIN_DIRECTORY
from nmtcore import metrics

RUN_OVERRIDES = {
    # A larger vocabulary for the third language, as the automatic recipe would choose.
    "german_and_french": ["data.target_lang=de,fr", "tokenizer.pieces=7500"],
    "seed_0": [],
    "seed_1": ["train.seed=1"],
    "seed_2": ["train.seed=2"],
    "word_dropout": ["augment.word_dropout=0.1"],
    "synonyms": ["augment.synonyms=0.1"],
    "subword_sampling": ["augment.subword_sampling=0.1"],
    "casing": ["augment.casing=0.1"],
    # Half the steps of `german_and_french`, so the same number of epochs per language.
    "german": ["train.steps=500"],
    "french": ["train.steps=500", "data.target_lang=fr"],
}


def train_run(run_directory: Path, idle_cores: queue.Queue[int]) -> None:
    if (run_directory / "model").exists():
        return
    core = idle_cores.get()
    command = ["taskset", "-c", str(core), str(BIN_DIRECTORY / "jaxnmt"), "train"]
    command += ["--config", "multi30k_quick", "--out", str(run_directory), "train.validate_every=1000"]
    try:
        with run_directory.with_suffix(".log").open("a") as log_file:
            subprocess.run(command + RUN_OVERRIDES[run_directory.name], stderr=log_file, check=True)
    finally:
        idle_cores.put(core)


def evaluate_run(run_directory: Path) -> None:
    """Print the BLEU for each target language, and how many outputs are in that language."""
    translator = torchnmt.load(run_directory / "model")
    pairs = {language: read_dataset("multi30k", ["valid"], ("en", language))[0] for language in ("de", "fr")}
    for language in translator.target_langs:
        sources, references = map(list, zip(*pairs[language], strict=True))
        hypotheses = [result.text for result in translator.translate(sources, target_lang=language, beam=4)]
        report = metrics.evaluate(hypotheses, references, language)
        other_references = [target for _, target in pairs["fr" if language == "de" else "de"]]
        on_target_count = sum(
            sentence_chrf(hypothesis, [reference]).score > sentence_chrf(hypothesis, [other_reference]).score
            for hypothesis, reference, other_reference in zip(
                hypotheses, references, other_references, strict=True
            )
        )
        print(
            f"{run_directory.name}, {language}: val {report['bleu']:.2f} ± {report['bleu_interval']:.1f}; "
            f"{on_target_count} of {len(hypotheses)} are closer to this language's reference, by chrF",
            flush=True,
        )


def main(directory: Path, run_names: list[str]) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    run_directories = [directory / name for name in run_names]
    idle_cores = queue.Queue[int]()
    for core in os.sched_getaffinity(0):
        idle_cores.put(core)
    with concurrent.futures.ThreadPoolExecutor(idle_cores.qsize()) as pool:
        list(pool.map(lambda run_directory: train_run(run_directory, idle_cores), run_directories))
    for run_directory in run_directories:
        evaluate_run(run_directory)


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "runs/data_recipes"), sys.argv[2:] or list(RUN_OVERRIDES))
