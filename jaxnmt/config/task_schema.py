"""The `adapt`, `distill` and `tune` sections: fine-tuning, distillation and hyperparameter tuning."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from jaxnmt.config.data_schema import File
from nmtcore.settings import Settings


class AdaptConfig(Settings):
    init: File | None = Field(default=None, description="The directory of the pretrained model to fine-tune.")
    freeze: tuple[Literal["embeddings", "encoder", "decoder"], ...] = Field(
        default=(), description="The modules whose weights are frozen, as in `embeddings,encoder`."
    )
    lora_rank: int | None = Field(
        default=None,
        ge=1,
        description="The rank of LoRA adapters on the layers' matrices; all other weights are frozen. "
        "`null`: full fine-tuning.",
    )
    adversarial: float = Field(
        default=0.0,
        ge=0,
        description="Domain-adversarial training: the scale of the reversed gradient that the encoder gets "
        "from a classifier of in-domain against `general` pairs. 0 disables it.",
    )

    @field_validator("freeze", mode="before")
    @classmethod
    def _split_module_names(cls, names: object) -> object:
        return [name.strip() for name in names.split(",")] if isinstance(names, str) else names or ()

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if not self.init and (self.freeze or self.lora_rank):
            raise ValueError("freeze and lora_rank need a pretrained model: give --init")
        if {"encoder", "decoder"} <= set(self.frozen) and "embeddings" in self.frozen:
            raise ValueError("freeze leaves nothing to train")
        if self.adversarial and "encoder" in self.freeze:
            raise ValueError("adversarial trains the encoder, so freeze must not include it")
        return self

    @property
    def frozen(self) -> tuple[str, ...]:
        """The frozen modules: `freeze`, plus the embeddings with LoRA."""
        return (*self.freeze, "embeddings") if self.lora_rank else self.freeze


class DistillConfig(Settings):
    teacher: File | None = Field(default=None, description="The teacher's model directory.")
    soft_weight: float = Field(
        default=0.5,
        ge=0,
        le=1,
        description="The fraction of the loss that is the KL divergence from the teacher's soft labels. "
        "With 0, the student trains a new tokenizer.",
    )
    temperature: float = Field(
        default=1.0,
        gt=0,
        description="The softmax temperature for soft labels, applied to both models' logits.",
    )
    top_k: int = Field(
        default=8,
        ge=1,
        le=256,
        description="The number of the teacher's highest logits stored per target position.",
    )
    sequence_level: bool = Field(
        default=True,
        description="Sequence-level distillation: stage one trains on the teacher's translations instead of "
        "the references.",
    )
    beam: int = Field(default=4, ge=1, le=16, description="The beam size for the teacher's translations.")
    monolingual: tuple[File, ...] = Field(
        default=(), description="Files of additional source-language text for the teacher to translate."
    )
    fine_tune: float = Field(
        default=0.3,
        ge=0,
        lt=1,
        description="The fraction of `train.steps` for stage two, which fine-tunes on the references.",
    )

    @field_validator("monolingual", mode="before")
    @classmethod
    def _wrap_single_file(cls, files: object) -> object:
        return [files] if isinstance(files, str) else files or ()

    @model_validator(mode="after")
    def _check_teacher_is_used(self) -> Self:
        if not (self.soft_weight or self.sequence_level or self.monolingual):
            raise ValueError(
                "the teacher is unused: set distill.soft_weight > 0, distill.sequence_level=true "
                "or distill.monolingual"
            )
        return self

    @property
    def has_soft_labels(self) -> bool:
        return bool(self.teacher and self.soft_weight)


class Range(Settings):
    """A hyperparameter's search interval, sampled on a logarithmic scale if `log`."""

    low: float
    high: float
    log: bool = False

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if self.low >= self.high or (self.log and self.low <= 0):
            raise ValueError("low must be below high, and above 0 if log is set")
        return self


def _flatten_space(space: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield (dotted config key, range or choices) for each leaf of `space`."""
    for key, value in space.items():
        if isinstance(value, dict) and not value.keys() & Range.model_fields.keys():
            yield from _flatten_space(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value.split(",") if isinstance(value, str) else value


class TuneConfig(Settings):
    trials: int = Field(default=20, ge=1, description="The number of trials in the study, over all workers.")
    space: dict[str, Range | tuple[bool | int | float | str, ...]] = Field(
        default={
            "optimizer.learning_rate": Range(low=1e-5, high=1e-3, log=True),
            "optimizer.warmup": Range(low=2000, high=8000),
            "model.dropout": Range(low=0.1, high=0.3),
        },
        min_length=1,
        description="The search space: for each config key, a range (`low`, `high`, `log`) or a list of "
        "choices.",
    )
    # The URL may hold a password, so it is left out of every dump and repr.
    storage: str | None = Field(
        default=None,
        exclude=True,
        repr=False,
        description="The URL of the study's Optuna database. Unset: SQLite in the study's directory.",
    )

    @field_validator("space", mode="before")
    @classmethod
    def _merge_space_overrides(cls, space: object) -> object:
        """Flatten the keys, so that a nested override updates or removes the recipe's dotted entry."""
        if not isinstance(space, dict):
            return space
        merged: dict[str, Any] = {}
        for key, value in _flatten_space(space):
            is_range_update = isinstance(value, dict) and isinstance(merged.get(key), dict)
            merged[key] = merged[key] | value if is_range_update else value
        return {
            key: Range.parse(value) if isinstance(value, dict) else value
            for key, value in merged.items()
            if value is not None
        }
