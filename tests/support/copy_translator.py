"""A fake model with known output: it copies the source's words, in order or reversed."""

import functools

import numpy as np

from jaxnmt.data.demo_grammar import generate_demo_splits
from nmtcore.inference.attention_maps import group_words
from nmtcore.inference.engine import Trace, pad_sequences
from nmtcore.inference.translator import Translator
from nmtcore.languages import Direction
from nmtcore.model.config import ModelConfig
from nmtcore.model.directory import ModelMetadata
from nmtcore.model.tokenizer_training import train_tokenizer
from tests.support.builders import EOS_ID, PAD_ID, remove_padding


@functools.cache
def _get_tokenizer():
    return train_tokenizer((text for pair in generate_demo_splits()["train"][:500] for text in pair), 500)


class CopyEngine:
    workers = 2

    def __init__(self, reverse):
        self._step = -1 if reverse else 1
        self.batches = []  # the decoded sources of each `search` call

    def batch_size(self, length, beams):
        return 8

    def run(self, job, items, on_progress=None):
        """One batch, so that `batches` does not depend on the timing of threads."""
        if on_progress:
            on_progress(len(items))
        return job(items) if items else []

    def _get_output_order(self, ids):
        """The source token index for each output position."""
        words = group_words(_get_tokenizer().get_target_pieces(ids[:-1]), 0)
        return [index for word in words[:: self._step] for index in word]

    def search(self, source, options, terms=None):
        rows = remove_padding(source)
        self.batches.append([_get_tokenizer().decode(row) for row in rows])
        ids = pad_sequences(
            [[*(row[index] for index in self._get_output_order(row)), EOS_ID] for row in rows], PAD_ID
        )
        return ids[:, None], np.full((len(rows), 1), -1.0)

    def trace(self, source, target):
        cross = np.zeros((1, len(source), 1, max(source.shape[1], target.shape[1]), source.shape[1]))
        for index, row in enumerate(remove_padding(source)):
            order = self._get_output_order(row)
            cross[0, index, 0, range(len(order)), order] = 1
        return Trace(None, None, None, None, cross)


def create_copy_translator(reverse=False, direction=("en", "de")):
    tokenizer = _get_tokenizer()
    config = ModelConfig(vocabulary=tokenizer.vocabulary)
    metadata = ModelMetadata(directions=(Direction(*direction),), model=config, tokenizer=tokenizer.spec)
    return Translator(CopyEngine(reverse), metadata, tokenizer)
