"""The `data` and `augment` sections of a recipe."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self

import pydantic
from pydantic import AfterValidator, Field, field_validator, model_validator

from nmtcore.errors import require_local_path
from nmtcore.settings import Settings, find_nearest_key

# Stored as an absolute path, so that a run resumes from any working directory.
File = Annotated[Path, AfterValidator(lambda path: require_local_path(path).expanduser().absolute())]
Role = Literal["train", "valid", "test"]  # the dataset split
ROLES: tuple[Role, ...] = ("train", "valid", "test")
DATASETS = ("demo", "multi30k", "iwslt17")
TRAINING_KEYS = ("dataset", "source", "corpus", "corpora")
# Keys of `data` that are defaults for the entries of `data.corpora`.
INHERITED_KEYS = ("source_lang", "target_lang", "source_column", "target_column", "separator")


class CorpusConfig(Settings):
    model_config = pydantic.ConfigDict(coerce_numbers_to_str=True)

    dataset: str | None = Field(
        default=None, description="A named dataset to train on: `demo`, `multi30k`, `iwslt17` or `tfds:NAME`."
    )
    source: File | None = Field(
        default=None, description="The training set's source file, one sentence per line."
    )
    target: File | None = Field(
        default=None, description="The training set's target file, line-aligned with `source`."
    )
    corpus: File | None = Field(
        default=None, description="The training set as one bilingual file: TSV, CSV, JSON Lines or TMX."
    )
    valid_source: File | None = Field(
        default=None, description="The validation set's source file, one sentence per line."
    )
    valid_target: File | None = Field(
        default=None, description="The validation set's target file, line-aligned with `valid_source`."
    )
    valid_corpus: File | None = Field(
        default=None, description="The validation set as one bilingual file: TSV, CSV, JSON Lines or TMX."
    )
    test_source: File | None = Field(
        default=None,
        description="The test set's source file. Its sentences are removed from the training set.",
    )
    test_target: File | None = Field(
        default=None, description="The test set's target file, line-aligned with `test_source`."
    )
    test_corpus: File | None = Field(
        default=None,
        description="The test set as one bilingual file: TSV, CSV, JSON Lines or TMX. Its source sentences "
        "are removed from the training set.",
    )
    source_lang: str | None = Field(
        default=None,
        description="The source language code, or several as in `de,fr`. Unset: the suffix of the source "
        "file's name.",
    )
    target_lang: str | None = Field(
        default=None,
        description="The target language code, or several as in `de,fr`. Unset: the suffix of the target "
        "file's name.",
    )
    source_column: str | None = Field(
        default=None,
        description="The source column of a bilingual file: a header, a 1-based index or a JSON key. Unset: "
        "inferred from `source_lang`.",
    )
    target_column: str | None = Field(
        default=None,
        description="The target column of a bilingual file: a header, a 1-based index or a JSON key. Unset: "
        "inferred from `target_lang`.",
    )
    separator: Literal["tab", "comma", "semicolon", "pipe"] | None = Field(
        default=None,
        description="The column delimiter of a TSV or CSV file. Unset: inferred from its first lines.",
    )
    weight: float | None = Field(
        default=None,
        gt=0,
        description="The corpus's sampling weight, relative to the other corpora's weights.",
    )
    general: bool = Field(
        default=False,
        description="Marks a general-domain corpus, which is validated separately and is not used for model "
        "selection.",
    )

    @field_validator("dataset")
    @classmethod
    def _check_dataset(cls, name: str | None) -> str | None:
        if name is not None and name not in DATASETS and not re.fullmatch(r"tfds:.+", name):
            suggestion = find_nearest_key(name, DATASETS)
            raise ValueError(f"there is no data set '{name}'; did you mean '{suggestion}', or tfds:NAME?")
        return name

    @field_validator("source_lang", "target_lang", mode="before")
    @classmethod
    def _join_languages(cls, codes: object) -> object:
        return ",".join(map(str, codes)) if isinstance(codes, list) else codes

    @model_validator(mode="after")
    def _check_files(self) -> Self:
        for prefix, suffix in (("", ""), ("valid_", ""), ("test_", ""), ("", "_column")):
            source, target = f"{prefix}source{suffix}", f"{prefix}target{suffix}"
            if (getattr(self, source) is None) != (getattr(self, target) is None):
                hint = "" if suffix else f". One file with both languages is {prefix}corpus"
                raise ValueError(f"{source} and {target} go together; one of them is missing{hint}")
            if not suffix and getattr(self, source) and getattr(self, f"{prefix}corpus"):
                raise ValueError(f"give either {prefix}corpus or {source} and {target}, not both")
        if self.dataset and self.get_files("train"):
            raise ValueError("give either dataset or files to train on, not both")
        if self.source_column and self.source_column == self.target_column:
            raise ValueError("source_column and target_column are the same")
        return self

    def get_files(self, role: Role) -> list[Path]:
        prefix = "" if role == "train" else f"{role}_"
        return [path for key in ("source", "target", "corpus") if (path := getattr(self, prefix + key))]

    @property
    def has_training_data(self) -> bool:
        return bool(self.dataset or self.get_files("train"))


class DataConfig(CorpusConfig):
    corpora: tuple[CorpusConfig, ...] = Field(
        default=(),
        description="A list of corpora, each with the keys from `dataset` to `general`. Languages, columns "
        "and `separator` are inherited from `data`.",
    )
    temperature: float = Field(
        default=1.0,
        gt=0,
        description="The sampling temperature: corpora are sampled in proportion to size^(1/temperature).",
    )
    general_share: float = Field(
        default=0.25,
        gt=0,
        lt=1,
        description="The fraction of sampled pairs that comes from the `general` corpora.",
    )
    hold_out: int = Field(
        default=1000,
        ge=1,
        description="Training pairs held out for validation in each direction that has no validation set; "
        "at most 10% of the corpus.",
    )
    max_length: int = Field(
        default=256,
        ge=2,
        description="The maximum length of a source or target, in tokens. Longer pairs are dropped.",
    )
    max_ratio: float | None = Field(
        default=3.0,
        ge=1,
        description="The length-ratio filter: a pair is dropped if, in tokens, longer side > max_ratio * "
        "(shorter side + 2). `null` disables it.",
    )
    drop_duplicates: bool = Field(
        default=True, description="Deduplicate each training corpus, keeping the first occurrence of a pair."
    )

    @model_validator(mode="after")
    def _check_sampling_weights(self) -> Self:
        weights = [entry.weight for entry in self.entries if entry.has_training_data and not entry.general]
        if not weights:
            raise ValueError(
                "there is nothing to train on: give --source and --target, --corpus, or data.dataset"
            )
        if any(entry.general and entry.weight for entry in self.entries):
            raise ValueError("a general corpus takes no weight; set data.general_share")
        if any(weights) and not all(weights):
            raise ValueError("give every corpus a weight, or none")
        if any(weights) and self.temperature != 1:
            raise ValueError("give weights or a temperature, not both")
        return self

    @property
    def entries(self) -> list[CorpusConfig]:
        """This section itself, then its `corpora`, with the unset INHERITED_KEYS filled in."""
        return [
            entry.model_copy(
                update={key: getattr(entry, key) or getattr(self, key) for key in INHERITED_KEYS}
            )
            for entry in (self, *self.corpora)
        ]


class AugmentConfig(Settings):
    word_dropout: float = Field(
        default=0.0, ge=0, lt=1, description="The probability of deleting each source word."
    )
    synonyms: float = Field(
        default=0.0,
        ge=0,
        le=1,
        description="The probability of replacing each English word that has a WordNet synonym.",
    )
    subword_sampling: float = Field(
        default=0.0,
        ge=0,
        lt=1,
        description="Subword regularisation: the probability of undoing each piece's BPE merge.",
    )
    casing: float = Field(
        default=0.0,
        ge=0,
        le=1,
        description="The probability of converting a source to upper, lower or title case. With upper case, "
        "the target is converted too.",
    )
    reversed_epochs: int = Field(
        default=0,
        ge=0,
        description="Bidirectional training: the number of initial epochs in which half of the pairs have "
        "source and target swapped.",
    )
    wordnet: File = Field(
        default=Path("/usr/share/wordnet"),
        description="The WordNet directory for `synonyms`, which holds `index.noun` and `data.noun`.",
    )
