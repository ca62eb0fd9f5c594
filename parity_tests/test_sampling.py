"""Both twins sample from the same distribution as transformers' logits warpers."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import jaxnmt.search.sampling
import torchnmt.search.sampling

SAMPLE_COUNT = 20_000


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1.0, 0, 1.0), (0.5, 4, 1.0), (1.5, 0, 0.7), (0.8, 6, 0.9)]
)
def test_token_frequencies_match_the_filtered_distribution(temperature, top_k, top_p):
    log_probs = torch.randn(1, 12, generator=torch.manual_seed(0)).log_softmax(-1)
    filtered = log_probs
    for warper in (
        TemperatureLogitsWarper(temperature),
        TopKLogitsWarper(top_k or 12),
        TopPLogitsWarper(top_p),
    ):
        filtered = warper(None, filtered)
    expected = filtered.softmax(-1)[0].numpy()

    rows = log_probs.expand(SAMPLE_COUNT, -1)
    rng_keys = np.arange(SAMPLE_COUNT)
    torch_tokens = torchnmt.search.sampling.sample_tokens(
        rows, torch.tensor(rng_keys), torch.tensor([5]), temperature, top_k, top_p
    ).numpy()
    jax_tokens = jaxnmt.search.sampling.sample_tokens(
        jnp.asarray(rows.numpy()), jnp.uint32(rng_keys), jnp.int32(5), temperature, top_k, top_p
    )

    np.testing.assert_array_equal(jax_tokens, torch_tokens)
    frequencies = np.bincount(torch_tokens, minlength=12) / SAMPLE_COUNT
    assert (np.abs(frequencies - expected) <= 4 * np.sqrt(expected * (1 - expected) / SAMPLE_COUNT)).all()
