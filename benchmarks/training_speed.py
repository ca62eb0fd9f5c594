"""Training throughput of Transformer-base on one GPU: `jaxnmt train`, Eole and a plain PyTorch loop.

    python -m benchmarks.training_speed [BATCH_TOKENS [STEPS_PER_SAMPLE]]

All use the same synthetic corpus, architecture, tokens per batch, bf16 and AdamW. Padding tokens and
compilation time are excluded.
"""

import itertools
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.against_eole import measure_eole_throughput, measure_jaxnmt_throughput
from benchmarks.preparation import generate_corpus
from jaxnmt.data.token_store import TokenStore
from jaxnmt.run.directory import RunDirectory
from jaxnmt.run.setup import load_prepared_run
from nmtcore.inference.engine import pad_sequences
from nmtcore.model.config import ModelConfig
from nmtcore.model.positions import compute_sinusoid_table

PAD_ID, BOS_ID = 0, 2
SAMPLE_COUNT = 9  # At the default length, they far outlast the batches prefetched during compilation.


class PlainTransformer(nn.Module):
    """`nn.Transformer` with tied embeddings and sinusoidal positions."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.embeddings = nn.Embedding(config.vocabulary.target_size, config.width)
        nn.init.normal_(self.embeddings.weight, std=config.width**-0.5)
        self.register_buffer("positions", torch.tensor(compute_sinusoid_table(config)))
        self.transformer = nn.Transformer(
            d_model=config.width,
            nhead=config.heads,
            num_encoder_layers=config.encoder_layers,
            num_decoder_layers=config.decoder_layers,
            dim_feedforward=config.feed_forward_width,
            dropout=config.dropout,
            batch_first=True,
            norm_first=True,
        )
        # The jaxnmt model has no dropout on attention weights or inside the feed-forward block.
        for module in self.transformer.modules():
            if isinstance(module, nn.MultiheadAttention):
                module.dropout = 0.0
            elif isinstance(module, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer):
                module.dropout = nn.Identity()

    def embed(self, ids: Tensor) -> Tensor:
        return self.embeddings(ids) * self.embeddings.embedding_dim**0.5 + self.positions[: ids.size(1)]

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        """Return the mean loss for `source` [batch, source_length] and `target` [batch, target_length]."""
        padding_mask = source == PAD_ID
        hidden_states = self.transformer(
            self.embed(source),
            self.embed(F.pad(target[:, :-1], [1, 0], value=BOS_ID)),
            tgt_mask=nn.Transformer.generate_square_subsequent_mask(target.size(1), target.device),
            src_key_padding_mask=padding_mask,
            memory_key_padding_mask=padding_mask,
            tgt_is_causal=True,
        )
        logits = F.linear(hidden_states, self.embeddings.weight).flatten(0, 1)
        return F.cross_entropy(logits, target.flatten(), ignore_index=PAD_ID, label_smoothing=0.1)


def iterate_batches(pairs: TokenStore, batch_tokens: int) -> Iterator[list[Tensor]]:
    """Yield padded [source, target] batches of pairs with similar lengths, in random order."""
    remaining_indices = np.argsort(-pairs.lengths)
    batches = []
    while len(remaining_indices):
        max_length = int(pairs.select(remaining_indices[:1]).lengths[0])
        batch_indices, remaining_indices = np.split(remaining_indices, [max(1, batch_tokens // max_length)])
        batches.append(pairs.select(batch_indices))
    for index in np.random.default_rng(0).permutation(len(batches)):
        yield [
            torch.tensor(pad_sequences(np.split(side.gather_ids(), side.lengths.cumsum()[:-1]), PAD_ID))
            for side in (batches[index].source, batches[index].target)
        ]


def measure_pytorch_throughput(run: RunDirectory, batch_tokens: int, step_count: int) -> float:
    """Return target tokens per second."""
    device = "cuda"
    model = PlainTransformer(run.load_metadata()[0].model).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    _, data = load_prepared_run(run)
    batches = list(itertools.islice(iterate_batches(data.tokens, batch_tokens), step_count))
    device_batches = [[side.to(device) for side in batch] for batch in batches]
    for _ in range(2):  # The first pass is the warm-up for every batch shape.
        start_time = time.perf_counter()
        for batch in device_batches:
            with torch.autocast(device, torch.bfloat16):
                loss = model(*batch)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        assert loss.isfinite()  # This also synchronises with the device.
    return sum(int((target != PAD_ID).sum()) for _, target in batches) / (time.perf_counter() - start_time)


def measure_baselines(run: RunDirectory, batch_tokens: int, log_every: int) -> Iterator[tuple[str, float]]:
    yield "plain PyTorch", measure_pytorch_throughput(run, batch_tokens, log_every * SAMPLE_COUNT)
    torch.cuda.empty_cache()
    gpu_settings = {"world_size": 1, "gpu_ranks": [0], "compute_dtype": "bf16", "bucket_size": 50_000}
    for settings in ({"use_amp": True, "num_workers": 4}, {"use_amp": False, "num_workers": 4}):
        throughput = measure_eole_throughput(run, gpu_settings | settings, log_every, SAMPLE_COUNT)
        yield f"Eole with {settings}", throughput


def main(directory: Path, batch_tokens: int, log_every: int) -> None:
    run = RunDirectory(directory / "run")
    generate_corpus(directory, 200_000)
    overrides = [
        f"--source={directory / 'train.en'}",
        f"--target={directory / 'train.de'}",
        "data.hold_out=2",
        f"train.batch_tokens={batch_tokens}",
        "train.accumulate=1",
    ]
    throughput = measure_jaxnmt_throughput(run, overrides, log_every, SAMPLE_COUNT, recipe="wmt14_base")
    print(f"jaxnmt: {throughput:,.0f} target tokens/s", flush=True)
    for name, baseline in measure_baselines(run, batch_tokens, log_every):
        print(f"{name}: {baseline:,.0f}; jaxnmt's speedup is {throughput / baseline:.2f}×", flush=True)


if __name__ == "__main__":
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(
            Path(temporary_directory),
            batch_tokens=int(sys.argv[1]) if len(sys.argv) > 1 else 25_600,
            log_every=int(sys.argv[2]) if len(sys.argv) > 2 else 50,
        )
