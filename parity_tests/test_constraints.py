"""Both twins generate every required term, and find the best translation that contains the terms."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nmtcore.inference.engine import pad_sequences, pad_terms
from nmtcore.inference.search_options import SearchOptions
from tests.support.builders import (
    EOS_ID,
    PAD_ID,
    create_random_ids,
    create_random_weights,
    create_small_config,
    remove_padding,
)


def contains_term(ids, term):
    return any(ids[start : start + len(term)] == term for start in range(len(ids)))


def search_with_all_engines(twins, source, options, terms):
    """Assert that all engines agree, and return the ids."""
    ids, scores = twins.jax.search(source, options, pad_terms(terms, PAD_ID))
    for engine in (twins.torch, twins.kernels, twins.script):
        actual_ids, actual_scores = engine.search(source, options, pad_terms(terms, PAD_ID))
        np.testing.assert_allclose(actual_scores, scores, rtol=1e-5, atol=1e-6)
        assert remove_padding(actual_ids[scores > -np.inf]) == remove_padding(ids[scores > -np.inf])
    return ids


@pytest.fixture(scope="module")
def small_twins(create_twins):
    config = create_small_config(
        size=7, tie_output=False, decoder_layers=1, encoder_layers=1, shortlist=(EOS_ID, 4)
    )
    return create_twins(config, create_random_weights(config, seed=1))


TERMS_STRATEGY = st.lists(st.lists(st.integers(4, 6), min_size=1, max_size=4), min_size=1, max_size=4)


@settings(max_examples=15)
@given(terms=st.lists(TERMS_STRATEGY, min_size=4, max_size=4), seed=st.integers(0, 99))
def test_overlapping_terms_are_generated_despite_length_limit_and_shortlist(small_twins, terms, seed):
    source = create_random_ids([3, 9, 2, 6], size=7, seed=seed)
    options = SearchOptions(beam=3, n_best=2, max_length_ratio=0, max_length_extra=2)
    ids = search_with_all_engines(small_twins, source, options, terms)
    for row, (actual, row_terms) in enumerate(zip(remove_padding(ids[:, 0]), terms, strict=True)):
        assert all(contains_term(actual, term) for term in row_terms)
        single_ids, _ = small_twins.script.search(
            source[row : row + 1], options, pad_terms([row_terms], PAD_ID)
        )
        assert remove_padding(single_ids[0, 0]) == actual


def test_a_wide_beam_agrees_with_exhaustive_search(small_twins):
    terms = [[[4, 5], [6]], [[6, 5, 4]], [[5], [4], [6]], [[5, 5], [6]]]
    max_length = 5
    all_targets = [
        [*prefix, EOS_ID]
        for length in range(max_length)
        for prefix in itertools.product((4, 5, 6), repeat=length)
    ]
    all_targets += [list(truncated) for truncated in itertools.product((4, 5, 6), repeat=max_length)]
    source = create_random_ids([2, 4, 6, 8], size=7)
    options = SearchOptions(
        beam=96, n_best=3, stop="exact", max_length_ratio=0, max_length_extra=max_length - 3
    )
    ids = search_with_all_engines(small_twins, source, options, terms)
    for row, actual, row_terms in zip(source, ids, terms, strict=True):
        valid_targets = [
            target for target in all_targets if all(contains_term(target, term) for term in row_terms)
        ]
        log_probs = small_twins.torch.score(
            np.tile(row, (len(valid_targets), 1)), pad_sequences(valid_targets, PAD_ID)
        ).sum(1)
        order = np.argsort(-log_probs / list(map(len, valid_targets)))
        assert remove_padding(actual) == [valid_targets[index] for index in order[:3]]


@pytest.mark.parametrize(
    ("terms", "options", "message"),
    [
        ([[4]], {}, "batch, terms"),
        ([[[7]]], {}, "can generate"),
        ([[[1]]], {}, "can generate"),
        ([[[4]]], {"temperature": 1.0}, "sampling"),
    ],
)
def test_exported_forward_rejects_invalid_terms(small_twins, terms, options, message):
    with pytest.raises(torch.jit.Error, match=message):
        small_twins.script.module(torch.tensor([[4, EOS_ID]]), terms=torch.tensor(terms), **options)
