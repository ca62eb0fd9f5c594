"""Train the recipe `multi30k`, and score it by the protocol of Wu et al. 2021 and with sacreBLEU.

    python -m benchmarks.quality.best_multi30k [RUN [valid]]

A finished RUN is reused. `valid` scores the validation set instead of the test set.
"""

import sys
from pathlib import Path

from sacrebleu.metrics import BLEU
from sacremoses import MosesPunctNormalizer, MosesTokenizer

import torchnmt
from benchmarks.support.corpora import read_dataset
from benchmarks.whole_path import run_command
from jaxnmt.data.datasets import get_data_directory
from nmtcore import metrics
from nmtcore.readers.lines import read_lines


def tokenize_with_moses(texts: list[str]) -> list[str]:
    """Lowercase, normalise punctuation and tokenise, as Wu et al. do."""
    normalizer, tokenizer = MosesPunctNormalizer("de"), MosesTokenizer("de")
    return [tokenizer.tokenize(normalizer.normalize(text.lower()), return_str=True) for text in texts]


def main(run_directory: Path, split: str) -> None:
    if not (run_directory / "model").exists():
        training = run_command("jaxnmt", "train", "--config", "multi30k", "--out", run_directory)
        print(f"training: {training.seconds / 60:.0f} minutes")
    (pairs,) = read_dataset("multi30k", [split], ("en", "de"))
    sources, references = map(list, zip(*pairs, strict=True))
    tokenized_references = tokenize_with_moses(references)
    if split == "test":
        published_path = get_data_directory() / "multi30k/test_2016_flickr.lc.norm.tok.de"
        published_references = list(read_lines(published_path))
        match_count = sum(map(str.__eq__, tokenized_references, published_references))
        print(f"this tokenisation reproduces {match_count} of the published references")
        tokenized_references = published_references
    hypotheses = [result.text for result in torchnmt.load(run_directory / "model").translate(sources, beam=5)]
    metric = BLEU(tokenize="none", force=True)
    score = metric.corpus_score(tokenize_with_moses(hypotheses), [tokenized_references], n_bootstrap=1000)
    print(f"{split}, the paper's protocol:", score)
    print(f"{split}, cased:", metrics.evaluate(hypotheses, references, "de"))


if __name__ == "__main__":
    main(
        Path(sys.argv[1] if len(sys.argv) > 1 else "runs/multi30k"),
        sys.argv[2] if len(sys.argv) > 2 else "test",
    )
