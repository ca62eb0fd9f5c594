"""Batched engine calls on token ids (search, scoring, alignment)."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from nmtcore.inference.attention_maps import select_alignment_layer
from nmtcore.inference.engine import Engine, pad_sequences, pad_terms
from nmtcore.inference.search_options import SearchOptions

Ids = Sequence[int]
NBestList = list[tuple[list[int], float]]  # the unpadded ids and the score of each translation, best first


class JobItem(NamedTuple):
    source: Ids
    targets: Sequence[Ids] = ()  # a SearchJob's constraints, or the single target of any other job


@dataclasses.dataclass(frozen=True)
class Job:
    """An engine call with its options. Items of jobs that compare equal can share a batch."""

    engine: Engine
    pad_id: int

    @property
    def rows_per_item(self) -> int:
        """An item's memory cost in beam rows. Teacher forcing stores more, so it counts as 16."""
        return 16

    def get_length(self, item: JobItem) -> int:
        return max(map(len, [item.source, *item.targets]))

    def __call__(self, items: Sequence[JobItem]) -> list[Any]:
        raise NotImplementedError

    def _pad_pairs(self, items: Sequence[JobItem]) -> tuple[np.ndarray, np.ndarray]:
        source = pad_sequences([item.source for item in items], self.pad_id)
        target = pad_sequences([item.targets[0] for item in items], self.pad_id)
        return source, target


class ScoreJob(Job):
    def __call__(self, items: Sequence[JobItem]) -> list[float]:
        """Each target's log-probability."""
        return self.engine.score(*self._pad_pairs(items)).sum(1).tolist()


class AlignmentJob(Job):
    def __call__(self, items: Sequence[JobItem]) -> list[np.ndarray]:
        """Each pair's cross attention [target, source] in the alignment layer, averaged over heads."""
        cross = self.engine.trace(*self._pad_pairs(items)).cross_attention
        maps = cross[select_alignment_layer(len(cross))].mean(1)
        return [
            weights[: len(item.targets[0]), : len(item.source)]
            for weights, item in zip(maps, items, strict=True)
        ]


@dataclasses.dataclass(frozen=True)
class SearchJob(Job):
    options: SearchOptions
    has_terms: bool = False

    @property
    def rows_per_item(self) -> int:
        # Pruning leaves about half of the beams active.
        return -(-self.options.beam_size // 2) if self.options.pruning_margin else self.options.beam_size

    def __call__(self, items: Sequence[JobItem]) -> list[NBestList]:
        source = pad_sequences([item.source for item in items], self.pad_id)
        return self.collect_hypotheses(*self.engine.search(source, self.options, self.pad_terms(items)))

    def pad_terms(self, items: Sequence[JobItem]) -> np.ndarray | None:
        return pad_terms([item.targets for item in items], self.pad_id) if self.has_terms else None

    def collect_hypotheses(self, ids: np.ndarray, scores: np.ndarray) -> list[NBestList]:
        """Convert padded `ids` [batch, n_best, length] and their `scores` [batch, n_best]."""
        lengths = (ids != self.pad_id).sum(2)
        return [
            [
                (tokens[:length], score)
                for tokens, length, score in zip(*row, strict=True)
                if math.isfinite(score)
            ]
            for row in zip(ids.tolist(), lengths.tolist(), scores.tolist(), strict=True)
        ]


class Runner(Protocol):
    def __call__(self, job: Job, items: Sequence[JobItem]) -> list[Any]:
        """The job's result for each item, in order."""


def run_search(runner: Runner, job: SearchJob, items: Sequence[JobItem]) -> list[NBestList]:
    """Run `job`. When sampling, each of the `n_best` samples is a job with a seed of its own."""
    options = job.options
    if not options.temperature:
        return runner(job, items)
    n_best_lists: list[NBestList] = [[] for _ in items]
    for sample in range(options.n_best):
        seed = (
            options.seed + sample * 0x9E3779B1
        ) % 2**32  # The stride keeps nearby seeds' samples distinct.
        sample_job = dataclasses.replace(job, options=options.model_copy(update={"n_best": 1, "seed": seed}))
        for n_best, samples in zip(n_best_lists, runner(sample_job, items), strict=True):
            n_best += samples
    return [sorted(n_best, key=lambda hypothesis: -hypothesis[1]) for n_best in n_best_lists]
