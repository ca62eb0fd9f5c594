"""The model configuration from which both twins are built."""

from typing import Literal, Self

from pydantic import Field, model_validator

from nmtcore.settings import Settings

# Far above any published model, and low enough that a mistyped size fails before it exhausts memory.
MAX_WIDTH = 2**16
MAX_FEED_FORWARD_WIDTH = 2**20
MAX_LAYERS = 2**10
# Limits on the position tables, which are computed when a model is loaded.
MAX_TABLE_ROWS = 2**22
MAX_TABLE_ELEMENTS = 2**30
MAX_POSITION = 2**31 - 1  # JAX holds positions as int32.


class Architecture(Settings):
    """The `model` section of a recipe."""

    width: int = Field(
        default=512,
        ge=2,
        le=MAX_WIDTH,
        multiple_of=2,
        description="d_model, the hidden size of embeddings and layer outputs.",
    )
    feed_forward_width: int = Field(
        default=2048,
        ge=1,
        le=MAX_FEED_FORWARD_WIDTH,
        description="d_ff, the inner size of the feed-forward sublayers.",
    )
    heads: int = Field(default=8, ge=1, le=MAX_WIDTH, description="Number of attention heads.")
    head_width: int | None = Field(
        default=None,
        ge=1,
        le=MAX_WIDTH,
        description="d_k, the size of each attention head. If unset, `width` / `heads`.",
    )
    encoder_layers: int = Field(default=6, ge=1, le=MAX_LAYERS, description="Number of encoder layers.")
    decoder_layers: int = Field(default=6, ge=1, le=MAX_LAYERS, description="Number of decoder layers.")
    dropout: float = Field(
        default=0.1, ge=0, lt=1, description="Dropout rate on the embeddings and on each sublayer's output."
    )
    attention_dropout: float = Field(
        default=0.0, ge=0, lt=1, description="Dropout rate on the attention weights."
    )
    norm: Literal["layer", "rms"] = Field(
        default="layer", description="Normalisation layer: LayerNorm or RMSNorm."
    )
    norm_place: Literal["pre", "post"] = Field(
        default="pre",
        description="Pre-norm (before each sublayer, and after the last layer) "
        "or post-norm (after each residual addition).",
    )
    norm_epsilon: float = Field(
        default=1e-5, gt=0, le=1, description="Epsilon that the normalisation layers add to the variance."
    )
    activation: Literal["relu", "gelu", "gelu_tanh", "swish"] = Field(
        default="relu",
        description="Feed-forward activation. `gelu` is exact GELU, `gelu_tanh` its tanh approximation, "
        "and `swish` is SiLU.",
    )
    gated: bool = Field(
        default=False,
        description="Gated feed-forward sublayers (GLU, as in GEGLU or SwiGLU): "
        "multiply the activation by a second projection.",
    )
    biases: bool = Field(
        default=True, description="Add biases to the attention and feed-forward projections."
    )
    output_bias: bool = Field(default=False, description="Add a bias to the output logits.")
    scale_attention: bool = Field(default=True, description="Divide attention scores by sqrt(d_k).")
    scale_embeddings: bool = Field(default=True, description="Multiply embeddings by sqrt(d_model).")
    scale_output: bool = Field(
        default=False, description="Divide the decoder output by sqrt(d_model) before the output projection."
    )
    share_embeddings: bool = Field(
        default=True, description="Share one embedding matrix between source and target."
    )
    tie_output: bool = Field(
        default=True, description="Weight tying: use the target embeddings as the output projection."
    )
    positions: Literal["sinusoidal", "sinusoidal_halves", "relative", "both"] = Field(
        default="sinusoidal",
        description="Positional encoding: sinusoidal with sines and cosines interleaved, sinusoidal with "
        "them concatenated (as in Marian), T5's relative position bias, or `sinusoidal` plus `relative`.",
    )
    relative_buckets: int = Field(
        default=32,
        ge=4,
        le=MAX_TABLE_ROWS,
        multiple_of=2,
        description="Number of distance buckets in the relative position bias.",
    )
    relative_distance: int = Field(
        default=128,
        ge=2,
        le=MAX_TABLE_ROWS,
        description="Maximum distance of the relative position bias; larger ones share the last bucket.",
    )
    self_attention: Literal["full", "local", "linear"] = Field(
        default="full",
        description="Self-attention in the encoder and decoder: full softmax attention, sliding-window "
        "attention, or linear attention. Cross-attention is always full.",
    )
    window: int = Field(
        default=50,
        ge=1,
        le=MAX_POSITION,
        description="Sliding-window radius of `self_attention=local`, in tokens on each side of the query.",
    )
    max_positions: int = Field(
        default=5000,
        ge=2,
        le=MAX_POSITION,
        description="Maximum sequence length, in tokens, of a source or a translation.",
    )

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if self.head_width is None and self.width % self.heads:
            raise ValueError(f"width {self.width} is not a multiple of heads {self.heads}")
        max_table_rows = min(MAX_TABLE_ROWS, MAX_TABLE_ELEMENTS // self.width)
        if self.positions != "relative" and self.max_positions > max_table_rows:
            raise ValueError(
                f"max_positions must be at most {max_table_rows:,} with positions={self.positions} "
                f"and width={self.width}, got {self.max_positions:,}"
            )
        if self.self_attention == "linear" and self.has_relative_bias:
            raise ValueError(
                f"self_attention=linear cannot be used with positions={self.positions}: "
                "it computes no scores to add the bias to"
            )
        if self.self_attention == "linear" and self.attention_dropout:
            raise ValueError(
                f"attention_dropout must be 0 with self_attention=linear, got {self.attention_dropout}: "
                "it computes no weights to drop"
            )
        if self.has_relative_bias and self.relative_distance <= self.relative_buckets // 2:
            raise ValueError("relative_distance must be more than half of relative_buckets")
        for option, is_used, required_setting in (
            ("window", self.self_attention == "local", "self_attention=local"),
            ("relative_buckets", self.has_relative_bias, "positions=relative"),
            ("relative_distance", self.has_relative_bias, "positions=relative"),
        ):
            if not is_used and getattr(self, option) != Architecture.model_fields[option].default:
                raise ValueError(f"{option} has no effect without {required_setting}")
        return self

    @property
    def has_relative_bias(self) -> bool:
        return self.positions in ("relative", "both")

    @property
    def max_attention_distance(self) -> int:
        """The maximum distance between a query and a key in self-attention."""
        return self.window if self.self_attention == "local" else self.max_positions

    @property
    def max_cache_length(self) -> int:
        """The maximum number of positions in the KV cache. Linear attention stores only a running sum."""
        return 1 if self.self_attention == "linear" else self.max_attention_distance + 1

    @property
    def head_size(self) -> int:
        return self.head_width or self.width // self.heads

    @property
    def attention_width(self) -> int:
        return self.heads * self.head_size

    @property
    def attention_scale(self) -> float:
        return self.head_size**-0.5 if self.scale_attention else 1.0


class Vocabulary(Settings):
    """The vocabulary sizes and special token ids that the model takes from its tokenizer."""

    source_size: int = Field(ge=1)
    target_size: int = Field(ge=1)
    pad_id: int = Field(ge=0)
    start_id: int = Field(ge=0)  # BOS, the decoder's first input
    end_id: int = Field(ge=0)  # EOS
    never_generated: tuple[int, ...] = ()  # token ids that decoding suppresses
    added_size: int = Field(default=0, ge=0)  # the number of ids that fine-tuning appended to each side

    @model_validator(mode="after")
    def _check_ids(self) -> Self:
        special_ids = [("pad_id", self.pad_id), ("start_id", self.start_id), ("end_id", self.end_id)]
        for name, token_id in special_ids + [("never_generated", token) for token in self.never_generated]:
            if not 0 <= token_id < self.target_size:
                raise ValueError(f"{name} must be from 0 to {self.target_size - 1}, got {token_id}")
        return self


class ModelConfig(Architecture):
    """The `model` section of a model directory's config.json."""

    vocabulary: Vocabulary
    # If not empty, decoding generates only these ids and, with shared embeddings, the source's ids.
    shortlist: tuple[int, ...] = ()

    @model_validator(mode="after")
    def _check_vocabulary(self) -> Self:
        if self.share_embeddings and self.vocabulary.source_size != self.vocabulary.target_size:
            raise ValueError("share_embeddings needs one vocabulary for source and target")
        if any(not 0 <= token < self.vocabulary.target_size for token in self.shortlist):
            raise ValueError("the shortlist has ids outside the vocabulary")
        return self
