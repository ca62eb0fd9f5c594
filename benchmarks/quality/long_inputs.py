"""Train each attention variant on single and concatenated Multi30k captions, and score it on both.

    python -m benchmarks.quality.long_inputs [DIRECTORY [VARIANT ...]]

Finished runs in DIRECTORY are reused.
"""

import random
import subprocess
import sys
from pathlib import Path

import torchnmt
from benchmarks.support.corpora import read_dataset
from benchmarks.whole_path import BIN_DIRECTORY, PLAIN_RECIPE
from nmtcore import metrics
from nmtcore.readers.pairs import Pair

VARIANTS = {
    "full": [],
    "relative": ["model.positions=relative"],
    "both": ["model.positions=both"],
    "local": ["model.self_attention=local"],
    "linear": ["model.self_attention=linear"],
}


def concatenate_pairs(pairs: list[Pair], min_words: int, max_words: int) -> list[Pair]:
    """Join random pairs, without replacement, into pairs of `min_words` to `max_words` source words."""
    rng = random.Random(0)
    remaining = list(pairs)
    rng.shuffle(remaining)
    long_pairs = []
    while remaining:
        sampled_length = rng.randint(min_words, max_words)
        word_count = 0
        sources, targets = [], []
        while remaining and word_count < sampled_length:
            next_word_count = len(remaining[-1][0].split())
            if word_count + next_word_count > max_words:
                break
            source, target = remaining.pop()
            sources.append(source)
            targets.append(target)
            word_count += next_word_count
        if word_count >= min_words:
            long_pairs.append((" ".join(sources), " ".join(targets)))
    return long_pairs


def write_split(directory: Path, split: str, pairs: list[Pair]) -> tuple[Path, Path]:
    source_path, target_path = directory / f"{split}.en", directory / f"{split}.de"
    source_path.write_text("".join(source + "\n" for source, _ in pairs), encoding="utf-8")
    target_path.write_text("".join(target + "\n" for _, target in pairs), encoding="utf-8")
    return source_path, target_path


def main(directory: Path, variants: list[str]) -> None:
    train_pairs, valid_pairs, test_pairs = read_dataset("multi30k", ["train", "valid", "test"], ("en", "de"))
    directory.mkdir(parents=True, exist_ok=True)
    train_source, train_target = write_split(
        directory, "train", train_pairs + concatenate_pairs(train_pairs, 20, 200)
    )
    valid_source, valid_target = write_split(directory, "valid", valid_pairs)
    options = ["--config", PLAIN_RECIPE, "train.steps=1500", "train.validate_every=1500"]
    options += ["--source", str(train_source), "--target", str(train_target)]
    options += ["--valid-source", str(valid_source), "--valid-target", str(valid_target)]
    test_sets = {"single captions": test_pairs, "100-200 words": concatenate_pairs(test_pairs, 100, 200)}
    for variant in variants:
        run_directory = directory / variant
        if not (run_directory / "model").exists():
            command = [str(BIN_DIRECTORY / "jaxnmt"), "train", "--out", str(run_directory)]
            subprocess.run([*command, *options, *VARIANTS[variant]], check=True)
        translator = torchnmt.load(run_directory / "model")
        for name, pairs in test_sets.items():
            sources, references = zip(*pairs, strict=True)
            hypotheses = [result.text for result in translator.translate(sources, format="raw", beam=4)]
            report = metrics.evaluate(hypotheses, references, "de")
            length_ratio = len(" ".join(hypotheses).split()) / len(" ".join(references).split())
            score = f"BLEU {report['bleu']:.1f} ± {report['bleu_interval']:.1f}"
            print(f"{variant}, {name} ({len(pairs)}): {score}, length ratio {length_ratio:.2f}", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "runs/long_inputs"), sys.argv[2:] or list(VARIANTS))
