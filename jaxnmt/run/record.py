"""run.json: its contents, the model that it describes, and the check of what may change on resume."""

import hashlib
from pathlib import Path

from jaxnmt.config.data_schema import Role
from jaxnmt.config.schema import Config
from jaxnmt.data.disk_cache import DiskCache
from jaxnmt.data.preparation import CLEANING_KEYS, learn_tokenizer
from jaxnmt.data.text_store import TextStore
from jaxnmt.data.vocabulary_extension import extend_vocabulary
from jaxnmt.run.pretrained import DROPOUT_KEYS, check_directions
from nmtcore.errors import UserError
from nmtcore.languages import Direction
from nmtcore.model.config import ModelConfig, Vocabulary
from nmtcore.model.directory import (
    ModelMetadata,
    compute_weights_checksum,
    load_metadata_and_tokenizer,
    load_tokenizer,
)
from nmtcore.model.tokenizer import Tokenizer, TokenizerSpec
from nmtcore.settings import Settings

FORMAT_VERSION = 1
# Config keys with these prefixes must not change on resume, except for _MUTABLE_KEYS.
_IMMUTABLE_KEY_PREFIXES = (
    "model.",
    "tokenizer.",
    "optimizer.name",
    "optimizer.relative",
    "adapt.",
    "distill.",
    "train.seed",
    *(f"data.{key}" for key in CLEANING_KEYS),
)
_MUTABLE_KEYS = {f"model.{key}" for key in DROPOUT_KEYS}
# Keys of RunRecord.sha256, which error messages also show.
_CORPUS_CHECKSUM_KEYS: dict[Role, str] = {
    "train": "training corpus",
    "valid": "validation corpus",
    "test": "test corpus",
}


class RunRecord(Settings):
    """The contents of run.json."""

    format_version: int = FORMAT_VERSION
    config: Config
    directions: tuple[Direction, ...]
    tokenizer: TokenizerSpec
    vocabulary: Vocabulary
    sha256: dict[str, str]  # of the corpora, the teacher's weights and the tokenizer's files


def flatten_config(config: Config, mode: str = "python") -> dict[str, object]:
    """Return {"section.key": value}. `mode` is passed to pydantic's `model_dump`."""
    return {
        f"{section_name}.{key}": value
        for section_name, section in config.model_dump(mode=mode).items()
        for key, value in section.items()
    }


def compute_input_checksums(config: Config, texts: TextStore) -> dict[str, str]:
    """Return the checksums of the corpora, and of the teacher's weights if there is a teacher."""
    checksums = {key: texts.compute_checksum(role) for role, key in _CORPUS_CHECKSUM_KEYS.items()}
    if config.distill.teacher:
        checksums["teacher"] = compute_weights_checksum(config.distill.teacher)
    return checksums


def create_metadata(config: Config, texts: TextStore, cache: DiskCache) -> tuple[ModelMetadata, Tokenizer]:
    """Describe a new run's model: `adapt.init` with an extended vocabulary, or one with a new tokenizer."""
    if config.adapt.init:
        metadata, tokenizer = load_metadata_and_tokenizer(config.adapt.init)
        check_directions(texts, metadata)
        return extend_vocabulary(metadata, tokenizer, texts.iterate_training_pairs())
    tokenizer = learn_tokenizer(texts, config, cache)
    model_config = ModelConfig(**config.model.model_dump(), vocabulary=tokenizer.vocabulary)
    return ModelMetadata(directions=texts.directions, model=model_config, tokenizer=tokenizer.spec), tokenizer


def restore_metadata(record: RunRecord, run_path: Path) -> tuple[ModelMetadata, Tokenizer]:
    """Describe an existing run's model. Raises a UserError if a tokenizer file fails its checksum."""
    files = {name: (run_path / name).read_bytes() for name in record.tokenizer.file_names}
    for name, content in files.items():
        if hashlib.sha256(content).hexdigest() != record.sha256.get(name):
            raise UserError(f"the tokenizer {run_path / name} has changed since the run began")
    tokenizer = load_tokenizer(record.tokenizer, files)
    metadata = ModelMetadata(
        directions=record.directions,
        model=ModelConfig(**record.config.model.model_dump(), vocabulary=record.vocabulary),
        tokenizer=record.tokenizer,
    )
    return metadata, tokenizer


def create_record(
    config: Config, metadata: ModelMetadata, tokenizer: Tokenizer, input_checksums: dict[str, str]
) -> RunRecord:
    file_checksums = {name: hashlib.sha256(content).hexdigest() for name, content in tokenizer.files.items()}
    return RunRecord(
        config=config,
        directions=metadata.directions,
        tokenizer=tokenizer.spec,
        vocabulary=metadata.model.vocabulary,
        sha256=input_checksums | file_checksums,
    )


def check_resumable(
    record: RunRecord, config: Config, texts: TextStore, input_checksums: dict[str, str], run_path: Path
) -> None:
    """Raise a UserError if the corpora, languages, teacher or an immutable key differ from `record`."""
    # Hash the corpora again, with the language codes spelt as in the record.
    checksums = input_checksums | {
        key: texts.compute_checksum(role, record.directions) for role, key in _CORPUS_CHECKSUM_KEYS.items()
    }
    differences = [f"the {key}" for key, checksum in checksums.items() if checksum != record.sha256.get(key)]
    if not set(texts.directions) <= {direction.canonicalize() for direction in record.directions}:
        differences = [f"the languages (were {', '.join(map(str, record.directions))})"]
    stored_values, new_values = flatten_config(record.config), flatten_config(config)
    for key, stored_value in stored_values.items():
        is_immutable = key.startswith(_IMMUTABLE_KEY_PREFIXES) and key not in _MUTABLE_KEYS
        if is_immutable and stored_value != new_values[key]:
            differences.append(f"{key} (was {stored_value}, is {new_values[key]})")
    if differences:
        raise UserError(
            f"the run in {run_path} cannot resume, because this has changed: {', '.join(differences)}. "
            "Undo that, or choose another --out"
        )
