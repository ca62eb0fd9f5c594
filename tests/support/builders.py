"""Small models and inputs for the tests."""

from pathlib import Path

import numpy as np

from jaxnmt.config.overrides import merge_configs
from jaxnmt.run.directory import RunDirectory
from jaxnmt.run.setup import resolve_config_and_texts
from nmtcore.inference.engine import pad_sequences
from nmtcore.model.config import ModelConfig, Vocabulary
from nmtcore.model.weights import get_weight_shapes

PAD_ID, BOS_ID, EOS_ID, FIRST_WORD_ID = 0, 2, 3, 4
STORED_FILES = Path(__file__).parents[1] / "format_1"
# Together, these cover every value of every architecture option.
ARCHITECTURE_VARIANTS = {
    "default": {},
    "post_norm": {
        "norm_place": "post",
        "activation": "gelu",
        "share_embeddings": False,
        "output_bias": True,
        "positions": "sinusoidal_halves",
    },
    "rms_gated": {
        "norm": "rms",
        "norm_epsilon": 1e-6,
        "activation": "gelu_tanh",
        "gated": True,
        "biases": False,
        "head_width": 6,
        "heads": 3,
        "scale_attention": False,
        "scale_embeddings": False,
        "scale_output": True,
        "tie_output": False,
        "positions": "relative",
    },
    "local": {"self_attention": "local", "window": 35, "activation": "swish", "encoder_layers": 1},
    "local_relative": {
        "self_attention": "local",
        "window": 3,
        "positions": "both",
        "relative_buckets": 4,
        "relative_distance": 3,
        "decoder_layers": 1,
    },
    "linear": {"self_attention": "linear"},
}
# Config overrides for a training run that takes seconds.
TINY_RUN = [
    "model.width=16",
    "model.feed_forward_width=32",
    "model.heads=2",
    "model.encoder_layers=1",
    "model.decoder_layers=1",
    "model.dropout=0.2",
    "model.attention_dropout=0.1",
    "tokenizer.pieces=450",
    "augment.word_dropout=0.1",
    "augment.subword_sampling=0.1",
    "augment.casing=0.05",
    "augment.reversed_epochs=1",
    "optimizer.decay=inverse_sqrt",
    "optimizer.warmup=4",
    "train.batch_tokens=256",
    "train.steps=20",
    "train.log_every=2",
    "train.validate_every=4",
    "train.checkpoint_every=4",
    "train.average=2",
]


def create_small_config(size=40, **overrides):
    """Return the ModelConfig of a small model with a vocabulary of `size` tokens."""
    vocabulary = Vocabulary(
        source_size=size,
        target_size=size,
        pad_id=PAD_ID,
        start_id=BOS_ID,
        end_id=EOS_ID,
        never_generated=(0, 1, 2),
    )
    defaults = {"width": 16, "feed_forward_width": 24, "heads": 2, "encoder_layers": 2, "decoder_layers": 2}
    return ModelConfig(**defaults | overrides, vocabulary=vocabulary)


def create_random_weights(config, seed=0):
    """Randomise every parameter, because a bias of 0 or a gain of 1 would hide a bug."""
    rng = np.random.default_rng(seed)

    def sample_weight(name, shape):
        mean = 1.0 if name.endswith("gain") else 0.0
        stddev = shape[-1] ** -0.5 if len(shape) == 2 else 0.2
        if name.startswith("embeddings") and config.scale_output:
            stddev = 1.0  # Otherwise the output distribution is nearly uniform, and hypotheses tie.
        return rng.normal(mean, stddev, shape).astype(np.float32)

    return {name: sample_weight(name, shape) for name, shape in get_weight_shapes(config).items()}


def create_random_ids(lengths, size=40, seed=0):
    """Return padded ids below `size`, [len(lengths), max(lengths)]. Rows end in EOS, or are all padding."""
    rng = np.random.default_rng(seed)
    sequences = [
        [*rng.integers(FIRST_WORD_ID, size, length - 1), EOS_ID] if length else [] for length in lengths
    ]
    return pad_sequences(sequences, PAD_ID)


def remove_padding(ids):
    """Return nested lists without PAD_ID, so that arrays with different padded lengths can be compared."""
    return ids[ids != PAD_ID].tolist() if ids.ndim == 1 else [remove_padding(row) for row in ids]


def write_pairs(directory, pairs, name="train", languages=("en", "de")):
    """Write two line-aligned files, and return their paths as the config's `data` section."""
    paths = [directory / f"{name}.{language}" for language in languages]
    for side, path in enumerate(paths):
        path.write_text("".join(pair[side] + "\n" for pair in pairs), encoding="utf-8")
    return dict(zip(("source", "target"), paths, strict=True))


def prepare_run(directory, data, **sections):
    """Set up a run in `directory` from config sections. Return its config, tokenizer and prepared data."""
    run = RunDirectory(directory)
    overrides = merge_configs({"data": data, "augment": {"reversed_epochs": 0}}, sections)
    config, texts = resolve_config_and_texts(None, overrides, run.cache)
    prepared_data = run.start_or_resume(config, texts)
    _, tokenizer = run.load_metadata()
    return config, tokenizer, prepared_data
