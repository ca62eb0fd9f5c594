"""The typed config of a training run."""

from typing import Literal, Self

from pydantic import Field, model_validator

from jaxnmt.config.data_schema import AugmentConfig, DataConfig
from jaxnmt.config.task_schema import AdaptConfig, DistillConfig, TuneConfig
from nmtcore.model.config import Architecture
from nmtcore.settings import Settings

MAX_VOCABULARY_SIZE = 80_000


class TokenizerConfig(Settings):
    pieces: int = Field(
        default=32_000,
        ge=300,
        le=MAX_VOCABULARY_SIZE,
        description="The maximum vocabulary size, in BPE pieces, including 256 byte-fallback pieces.",
    )
    sample: int = Field(
        default=2_000_000, ge=1, description="The maximum number of sentences sampled to train the tokenizer."
    )


class OptimizerConfig(Settings):
    name: Literal["muon", "adamw"] = Field(
        default="muon",
        description="The optimiser. With `muon`, embeddings, norm gains and biases still use AdamW.",
    )
    learning_rate: float = Field(
        default=1e-3, gt=0, description="The peak learning rate, reached at the end of warm-up."
    )
    relative: bool = Field(
        default=False, description="Scale each tensor's learning rate by the root mean square of its weights."
    )
    warmup: int = Field(
        default=4000, ge=0, description="The length of the linear learning-rate warm-up, in steps."
    )
    decay: Literal["inverse_sqrt", "linear", "cosine"] = Field(
        default="inverse_sqrt",
        description="The learning-rate schedule after warm-up. `linear` and `cosine` reach zero at "
        "`train.steps`.",
    )
    weight_decay: float = Field(
        default=0.1, ge=0, description="The decoupled weight decay coefficient, for matrices and embeddings."
    )
    beta1: float = Field(default=0.9, ge=0, lt=1, description="The decay rate of AdamW's first moment.")
    beta2: float = Field(default=0.98, ge=0, lt=1, description="The decay rate of AdamW's second moment.")
    clip_norm: float | None = Field(
        default=1.0, gt=0, description="Gradient clipping: the maximum global L2 norm. `null` disables it."
    )


class TrainConfig(Settings):
    steps: int = Field(default=100_000, ge=1, description="The total number of optimiser steps.")
    seed: int = Field(
        default=0,
        ge=0,
        lt=2**32,
        description="The random seed for weight initialisation, batch order and dropout.",
    )
    batch_tokens: int = Field(
        default=4096,
        ge=1,
        le=2**24,
        description="The batch size, in tokens per side, padding included, over all devices.",
    )
    accumulate: int = Field(
        default=1,
        ge=1,
        le=2**16,
        description="Gradient accumulation: the number of batches per optimiser step.",
    )
    label_smoothing: float = Field(
        default=0.1,
        ge=0,
        lt=1,
        description="The probability mass that label smoothing spreads over the vocabulary.",
    )
    consistency: float = Field(
        default=0.0,
        ge=0,
        description="R-Drop: the loss weight of the KL divergence between two dropout passes. 0 disables it.",
    )
    consistency_after: int = Field(
        default=0, ge=0, description="The number of epochs before R-Drop (`consistency`) starts."
    )
    precision: Literal["auto", "bf16", "float32"] = Field(
        default="auto",
        description="The dtype of matrix multiplications. `auto` is bf16, except on a CPU without bf16 "
        "support.",
    )
    parallelism: Literal["jit", "fsdp", "pmap"] = Field(
        default="jit",
        description="The multi-device strategy. `jit` and `pmap` are data-parallel; `fsdp` also shards the "
        "weights and the optimiser state.",
    )
    gradient_checkpointing: bool = Field(
        default=False, description="Recompute each layer's activations in the backward pass, to save memory."
    )
    flash_attention: bool = Field(
        default=True, description="Use cuDNN's flash attention when training on a GPU in bf16."
    )
    log_every: int = Field(default=50, ge=1, description="Steps between rows of `metrics.jsonl`.")
    validate_every: int = Field(default=1000, ge=1, description="Steps between validations.")
    select_by: Literal["bleu", "loss"] = Field(
        default="bleu", description="The validation metric for model selection and early stopping."
    )
    patience: int | None = Field(
        default=10,
        ge=1,
        description="Early stopping: the number of consecutive validations without improvement that ends "
        "the run. `null` disables it.",
    )
    checkpoint_every: int = Field(default=1000, ge=1, description="Steps between checkpoints.")
    keep_checkpoints: int = Field(
        default=5, ge=2, description="The number of recent checkpoints to keep, in addition to the best one."
    )
    average: int = Field(
        default=1,
        ge=1,
        description="Checkpoint averaging: the number of checkpoints averaged at the end of training. The "
        "average becomes the model if it validates best.",
    )

    @model_validator(mode="after")
    def _check_average(self) -> Self:
        if self.average > self.keep_checkpoints:
            raise ValueError(f"average {self.average} is more than keep_checkpoints {self.keep_checkpoints}")
        return self


class Config(Settings):
    data: DataConfig
    tokenizer: TokenizerConfig = TokenizerConfig()
    augment: AugmentConfig = AugmentConfig()
    model: Architecture = Architecture()
    optimizer: OptimizerConfig = OptimizerConfig()
    train: TrainConfig = TrainConfig()
    adapt: AdaptConfig = AdaptConfig()
    distill: DistillConfig = DistillConfig()
    tune: TuneConfig = TuneConfig()

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if self.data.max_length > self.model.max_positions:
            raise ValueError(
                f"data.max_length {self.data.max_length} is more than "
                f"model.max_positions {self.model.max_positions}"
            )
        return self

    @model_validator(mode="after")
    def _check_section_compatibility(self) -> Self:
        has_general_corpus = any(entry.general and entry.has_training_data for entry in self.data.entries)
        if self.adapt.adversarial and not has_general_corpus:
            raise ValueError(
                "adapt.adversarial needs general data: give --general-source and --general-target"
            )
        if self.augment.reversed_epochs and (self.adapt.init or self.distill.teacher):
            raise ValueError(
                "augment.reversed_epochs must be 0 when adapt.init or distill.teacher is set, "
                f"got {self.augment.reversed_epochs}"
            )
        has_target_augmentation = (
            self.augment.synonyms or self.augment.subword_sampling or self.augment.casing
        )
        if self.distill.has_soft_labels and has_target_augmentation:
            raise ValueError(
                "soft labels need unmodified targets, so distill.soft_weight > 0 allows "
                "only word_dropout in `augment`"
            )
        return self
