"""The report of `jaxnmt inspect`, on corpora that are read, tokenised and filtered as for training."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from jaxnmt.config.overrides import ConfigDict
from jaxnmt.data.disk_cache import DiskCache
from jaxnmt.data.filtering import FilterStatus
from jaxnmt.data.preparation import PreparedData, prepare_data
from jaxnmt.data.text_store import SIDES, StoredCorpus
from jaxnmt.run.record import create_metadata
from jaxnmt.run.setup import resolve_config_and_texts
from nmtcore.model.directory import load_metadata_and_tokenizer

_SAMPLE_COUNT = 3  # pairs shown per FilterStatus
_BIN_COUNT = 8
_BAR_WIDTH = 20  # characters


def _select_evenly[Items: (list, np.ndarray)](items: Items) -> Items:
    return items[:: max(1, len(items) // _SAMPLE_COUNT)][:_SAMPLE_COUNT]


def _collect_samples(
    data: PreparedData, corpora: list[StoredCorpus], status: FilterStatus
) -> list[dict[str, Any]]:
    """Return example pairs with `status`. `pair` is the 1-based index in the pair's corpus."""
    candidates = [
        (corpus, index)
        for corpus in corpora
        for index in _select_evenly(data.get_pair_indices(corpus, status))
    ]
    samples = []
    for corpus, index in _select_evenly(candidates):
        source, target = data.texts.get_pairs(np.array([index]))[0]
        pair_number = int(index) - corpus.pair_slice.start + 1
        samples.append({"pair": pair_number, "source": source[:200], "target": target[:200]})
    return samples


def _compute_length_histogram(data: PreparedData, corpora: list[StoredCorpus]) -> list[dict[str, int]]:
    """Equal bins cover lengths up to the 99th percentile, and one more bin holds the rest."""
    pairs = data.tokens.select(np.concatenate([data.get_pair_indices(corpus) for corpus in corpora]))
    if not len(pairs):
        return []
    max_length = int(pairs.lengths.max())
    bin_width = -(-int(np.quantile(pairs.lengths, 0.99)) // _BIN_COUNT)
    edges = [*range(1, min(max_length, bin_width * _BIN_COUNT + 1) + 1, bin_width), max_length + 1]
    counts = (np.histogram(side.lengths, edges)[0].tolist() for side in (pairs.source, pairs.target))
    return [
        {"from": start, "to": stop - 1, "source": source_count, "target": target_count}
        for start, stop, source_count, target_count in zip(edges, edges[1:], *counts, strict=False)
    ]


def inspect_corpora(recipe: str | None, overrides: ConfigDict) -> dict[str, Any]:
    """Return the report that `inspect --json` prints."""
    with tempfile.TemporaryDirectory(prefix="jaxnmt-") as directory:
        cache = DiskCache(Path(directory))
        config, texts = resolve_config_and_texts(recipe, overrides, cache)
        if config.distill.teacher:  # Distillation filters the corpus with the teacher's tokenizer.
            _, tokenizer = load_metadata_and_tokenizer(config.distill.teacher)
        else:
            _, tokenizer = create_metadata(config, texts, cache)
        data = prepare_data(texts, tokenizer, config.data, cache, hold_out=False)
        corpora = texts.training
        counts = data.count_statuses(corpora)
        return {
            "pairs_read": counts.total(),
            "pairs_kept": counts[FilterStatus.kept],
            "dropped": {status.name: counts[status] for status in FilterStatus if status.is_dropped},
            "corpora": [
                {
                    "name": corpus.name,
                    "source_lang": corpus.direction.source,
                    "target_lang": corpus.direction.target,
                    "pairs_read": corpus.size,
                    "pairs_kept": len(data.get_pair_indices(corpus)),
                }
                for corpus in corpora
            ],
            "lengths": _compute_length_histogram(data, corpora),
            "samples": {
                status.name: _collect_samples(data, corpora, status)
                for status in FilterStatus
                if counts[status]
            },
        }


def _escape_control_characters(text: str) -> str:
    """Prevent corpus text from sending escape sequences to the terminal."""
    return "".join(repr(char)[1:-1] if char < " " or "\x7f" <= char <= "\x9f" else char for char in text)


def format_report(report: dict[str, Any]) -> str:
    lines = [
        f"{corpus['name']}, {corpus['source_lang']} to {corpus['target_lang']}: "
        f"{corpus['pairs_read']:,} pairs read, {corpus['pairs_kept']:,} kept"
        for corpus in report["corpora"]
    ]
    lines += ["", "Dropped"]
    lines += [f"{count:>12,}  {reason.replace('_', ' ')}" for reason, count in report["dropped"].items()]
    lines += ["", f"{'Tokens':<12}{'sources':>12}{'targets':>{_BAR_WIDTH + 13}}"]
    max_count = max((row[side] for row in report["lengths"] for side in SIDES), default=1)
    for row in report["lengths"]:
        line = f"{row['from']:>5} - {row['to']:<4}"
        for side in SIDES:
            bar = "#" * round(_BAR_WIDTH * row[side] / max_count)
            line += f"{row[side]:>12,} {bar:<{_BAR_WIDTH}}"
        lines.append(line.rstrip())
    for status_name, samples in report["samples"].items():
        lines += ["", f"Samples, {status_name.replace('_', ' ')}"]
        for sample in samples:
            lines.append(f"{sample['pair']:>12,}  {_escape_control_characters(sample['source'])}")
            lines.append(f"{'':14}{_escape_control_characters(sample['target'])}")
    return "\n".join(lines)
