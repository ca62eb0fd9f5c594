"""JAX, Torch and reloaded TorchScript return the same search results, and the results are correct."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nmtcore.inference.engine import pad_sequences
from nmtcore.inference.search_options import SearchOptions
from tests.support.builders import (
    EOS_ID,
    PAD_ID,
    create_random_ids,
    create_random_weights,
    create_small_config,
    remove_padding,
)

SOURCE = create_random_ids([13, 1, 7, 4, 9, 2, 12, 5], seed=3)


def assert_engines_agree(twins, source, options):
    ids, scores = twins.jax.search(source, options)
    for engine in (twins.torch, twins.kernels, twins.script):
        actual_ids, actual_scores = engine.search(source, options)
        np.testing.assert_array_equal(actual_ids, ids)
        np.testing.assert_allclose(actual_scores, scores, rtol=1e-5, atol=1e-6)
    return ids, scores


@pytest.fixture(scope="module")
def variable_length_twins(create_twins):
    """A random model whose translations end at many different lengths."""
    config = create_small_config(output_bias=True, tie_output=False)
    weights = create_random_weights(config, seed=4)
    weights["embeddings.output_bias"][EOS_ID] += 1.2
    return create_twins(config, weights)


@pytest.mark.parametrize("beam", [1, 4])
def test_greedy_and_beam_tokens_are_identical(twins, beam):
    ids, scores = assert_engines_agree(twins, SOURCE, SearchOptions(beam=beam, n_best=beam))
    # The scores from the reordered KV cache must equal those of teacher forcing.
    targets = ids.reshape(-1, ids.shape[-1])
    forced_scores = twins.torch.score(SOURCE.repeat(beam, 0), targets).sum(1) / (targets != PAD_ID).sum(1)
    np.testing.assert_allclose(scores.reshape(-1), forced_scores, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {"beam": 4, "n_best": 4},
        {"beam": 3, "n_best": 2, "stop": "exact", "length_penalty": 0.6},
        {"beam": 2, "length_penalty": 4, "max_length_ratio": 0.7, "max_length_extra": 1},
        {"beam": 4, "n_best": 4, "length_penalty": 0},
        {"beam": 4, "n_best": 2, "prune": 0.4},
        {"temperature": 1.0, "seed": 2**32 - 1},
        {"temperature": 0.7, "top_k": 10, "top_p": 0.8, "seed": 7},
    ],
    ids=str,
)
def test_engines_agree_on_every_search_option(variable_length_twins, options):
    ids, _ = assert_engines_agree(variable_length_twins, SOURCE, SearchOptions(**options))
    assert len(set((ids != PAD_ID).sum(-1).flat)) > 1


def test_beam_size_one_is_greedy(variable_length_twins):
    ids = variable_length_twins.torch.search(SOURCE, SearchOptions(beam=1))[0][:, 0]
    logits = variable_length_twins.jax.trace(SOURCE, ids).logits
    np.testing.assert_array_equal(
        (logits[..., EOS_ID:].argmax(-1) + EOS_ID)[ids != PAD_ID], ids[ids != PAD_ID]
    )


@settings(max_examples=12)
@given(
    lengths=st.lists(st.integers(1, 20), min_size=1, max_size=6),
    seed=st.integers(0, 99),
    sampling=st.booleans(),
)
def test_search_is_batch_invariant(variable_length_twins, lengths, seed, sampling):
    options = SearchOptions(temperature=1.0, seed=seed) if sampling else SearchOptions(beam=4, n_best=4)
    source = create_random_ids(lengths, seed=seed)
    batched_ids, _ = assert_engines_agree(variable_length_twins, source, options)
    for row, length in enumerate(lengths):
        single_ids, _ = variable_length_twins.script.search(source[row : row + 1, :length], options)
        assert remove_padding(single_ids[0]) == remove_padding(batched_ids[row])


def test_search_is_invariant_to_padding_to_100_tokens(default_twins):
    source = create_random_ids([3, 100])
    options = SearchOptions()
    batched_ids, _ = assert_engines_agree(default_twins, source, options)
    single_ids, _ = assert_engines_agree(default_twins, source[:1, :3], options)
    assert remove_padding(single_ids[0]) == remove_padding(batched_ids[0])


def test_long_translations_continue_after_finished_rows_are_dropped(default_twins):
    source = create_random_ids([2, 1, 3, 30, 2, 1, 2, 3, 1, 2, 17, 3, 1, 2, 2, 1], seed=5)
    ids, _ = assert_engines_agree(default_twins, source, SearchOptions(beam=2, max_length_ratio=3))
    lengths = (ids[:, 0] != PAD_ID).sum(1)
    assert ((lengths > 32).sum(), (lengths > 64).sum()) == (2, 1)  # JAX's KV cache grows at 32 and 64.


def test_length_limit_is_proportional_to_each_source(create_twins):
    config = create_small_config(output_bias=True, max_positions=30)
    weights = create_random_weights(config)
    weights["embeddings.output_bias"][EOS_ID] = -100
    ids, _ = assert_engines_agree(
        create_twins(config, weights), create_random_ids([2, 5, 0, 20]), SearchOptions(beam=4)
    )
    assert (ids[:, 0] != PAD_ID).sum(1).tolist() == [3 * 2 + 10, 3 * 5 + 10, 0, 30]
    assert EOS_ID not in ids


def test_ties_are_broken_by_the_lower_token_id(create_twins):
    config = create_small_config(tie_output=False, output_bias=True)
    weights = create_random_weights(config)
    weights["embeddings.output"][:] = weights["embeddings.output_bias"][:] = 0
    weights["embeddings.output_bias"][EOS_ID] = -5
    options = SearchOptions(beam=3, n_best=3, max_length_ratio=0, max_length_extra=3)
    ids, _ = assert_engines_agree(create_twins(config, weights), SOURCE[:1], options)
    assert ids.tolist() == [[[4, 4, 4], [4, 4, 5], [4, 4, 6]]]


def test_a_wide_beam_with_the_exact_stop_rule_agrees_with_exhaustive_search(create_twins):
    token_ids = 4, 5
    max_length = 6
    config = create_small_config(size=6, tie_output=False)
    twins = create_twins(config, create_random_weights(config, seed=1))
    all_targets = [
        [*prefix, EOS_ID]
        for length in range(max_length)
        for prefix in itertools.product(token_ids, repeat=length)
    ]
    all_targets += [list(truncated) for truncated in itertools.product(token_ids, repeat=max_length)]
    targets = pad_sequences(all_targets, PAD_ID)
    source = create_random_ids([2, 3, 4, 5, 6, 7, 8, 9], size=6)
    options = SearchOptions(beam=96, n_best=5, stop="exact", max_length_ratio=0, max_length_extra=max_length)
    ids, _ = assert_engines_agree(twins, source, options)
    has_length_penalty_effect = False
    for row, n_best_ids in zip(source, ids, strict=True):
        log_probs = twins.torch.score(np.tile(row, (len(targets), 1)), targets).sum(1)
        order = np.argsort(-log_probs / (targets != PAD_ID).sum(1))
        assert remove_padding(n_best_ids) == [all_targets[index] for index in order[:5]]
        has_length_penalty_effect |= len(all_targets[order[0]]) > len(all_targets[log_probs.argmax()])
    assert has_length_penalty_effect


def test_exact_stop_rule_finds_better_scores_than_the_heuristic(variable_length_twins):
    source = create_random_ids(range(2, 18))
    heuristic, exact = (
        assert_engines_agree(variable_length_twins, source, SearchOptions(beam=2, stop=stop))[1]
        for stop in ("heuristic", "exact")
    )
    assert (exact >= heuristic - 1e-6).all()
    assert (exact > heuristic + 1e-3).any()


def test_only_the_default_search_is_pruned(variable_length_twins):
    unpruned = [
        SearchOptions(beam=4),
        SearchOptions(n_best=2),
        SearchOptions(stop="exact"),
        SearchOptions(prune=0),
    ]
    assert [options.pruning_margin for options in unpruned] == [0] * 4
    assert (SearchOptions().beam_size, SearchOptions().pruning_margin > 0) == (4, True)
    ids, _ = assert_engines_agree(variable_length_twins, SOURCE, SearchOptions())
    assert remove_padding(
        variable_length_twins.script.module(torch.tensor(SOURCE))[0].numpy()
    ) == remove_padding(ids)


def test_pruning_lies_between_greedy_and_full_search(variable_length_twins):
    def search_ids(**options):
        return remove_padding(variable_length_twins.script.search(SOURCE, SearchOptions(**options))[0])

    assert search_ids(prune=1e-6) == search_ids(beam=1) != search_ids(beam=4) == search_ids(prune=1e6)


@pytest.mark.parametrize("options", [{"beam": 4, "n_best": 4}, {"temperature": 1.0}], ids=str)
def test_shortlist_allows_only_listed_and_source_tokens(create_twins, options):
    shortlist = (EOS_ID, 5, 6, 7, 8, 9)
    config = create_small_config(shortlist=shortlist, encoder_layers=1, decoder_layers=1)
    twins = create_twins(config, create_random_weights(config))
    ids, _ = assert_engines_agree(twins, SOURCE, SearchOptions(**options))
    for n_best_ids, source in zip(ids, SOURCE, strict=True):
        assert set(n_best_ids.flat) <= {PAD_ID, *shortlist, *source}
    assert set(ids.flat) - {PAD_ID, *shortlist}
    unrestricted_ids, _ = twins.script.search(SOURCE, SearchOptions(**options, shortlist=False))
    assert any(
        set(n_best_ids.flat) - {PAD_ID, *shortlist, *source}
        for n_best_ids, source in zip(unrestricted_ids, SOURCE, strict=True)
    )
