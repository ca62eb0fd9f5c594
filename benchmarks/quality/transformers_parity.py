"""Compare both twins with transformers on pretrained checkpoints and the first 100 sentences of newstest2013.

    python -m benchmarks.quality.transformers_parity [NAME ...]

NMT_DATA must hold wmt/newstest2013.en and wmt/newstest2013.de.
"""

import sys
import tempfile
from pathlib import Path

import jaxnmt
import torchnmt
from benchmarks.support.corpora import read_newstest
from nmtcore.huggingface.importer import import_model
from nmtcore.model.directory import save_model
from nmtcore.readers.pairs import Pair
from parity_tests.oracle import Oracle, compare_with_oracle, create_search_options

SENTENCE_COUNT = 100
BATCH_SIZE = 10
LOGIT_TOLERANCE = 1e-4
SEARCH_OPTIONS = {"greedy": create_search_options(128, beam=1), "beam 4": create_search_options(128, beam=4)}


def check_parity(model_name: str, pairs: list[Pair]) -> bool:
    """Return whether both twins match transformers' logits and translations."""
    model = import_model(model_name)
    with tempfile.TemporaryDirectory() as directory:
        save_model(model, Path(directory))
        twins = {"JAX": jaxnmt.load(directory), "Torch": torchnmt.load(directory)}
    oracle = Oracle(model_name, model.metadata.tokenizer.source_prefix)
    results = []  # [batch][twin] -> (maximum logit error, mismatched sources for each search)
    for offset in range(0, len(pairs), BATCH_SIZE):
        sources, targets = map(list, zip(*pairs[offset : offset + BATCH_SIZE], strict=True))
        assert model.tokenizer.encode_source(sources) == oracle.encode_sources(sources)
        results.append(
            list(compare_with_oracle(oracle, twins.values(), sources, targets, SEARCH_OPTIONS.values()))
        )
    has_parity = True
    for twin, batch_results in zip(twins, zip(*results, strict=True), strict=True):
        max_error = max(error for error, _ in batch_results)
        print(f"{model_name}, {twin}: logits within {max_error:.1e}")
        for index, search_name in enumerate(SEARCH_OPTIONS):
            mismatches = [source for _, by_search in batch_results for source in by_search[index]]
            summary = f"  {search_name}: {len(pairs) - len(mismatches)} of {len(pairs)} identical"
            print(summary, *mismatches, sep="\n    ")
            has_parity &= max_error < LOGIT_TOLERANCE and not mismatches
    return has_parity


def main(model_names: list[str]) -> None:
    pairs = sorted(read_newstest(2013)[:SENTENCE_COUNT], key=lambda pair: -len(pair[0]))
    results = [check_parity(model_name, pairs) for model_name in model_names]
    sys.exit(not all(results))


if __name__ == "__main__":
    main(sys.argv[1:] or ["google-t5/t5-small", "google/flan-t5-small"])
