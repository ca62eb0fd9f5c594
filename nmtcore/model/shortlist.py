"""Vocabulary shortlists: decoding scores only the tokens that occur in the target language."""

import collections
import dataclasses
import itertools
from collections.abc import Iterable

from nmtcore.errors import UserError
from nmtcore.model.directory import Model


def add_shortlist(model: Model, texts: Iterable[str], size: int) -> Model:
    """Return `model` with a shortlist of EOS and the `size` most frequent target tokens in `texts`."""
    counts: collections.Counter[int] = collections.Counter()
    lines = (text for text in texts if text.strip())
    for chunk in itertools.batched(lines, 10_000):
        counts.update(itertools.chain.from_iterable(model.tokenizer.encode_target(chunk)))
    if not counts:
        raise UserError("there is no text to build a shortlist from")
    config = model.metadata.model
    ids = tuple(sorted({config.vocabulary.end_id, *(token for token, _ in counts.most_common(size))}))
    metadata = model.metadata.model_copy(update={"model": config.model_copy(update={"shortlist": ids})})
    return dataclasses.replace(model, metadata=metadata)
