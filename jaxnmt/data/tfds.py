"""Translation datasets from tensorflow-datasets (TFDS), read as ArrayRecord, which needs no TensorFlow."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

from jaxnmt.config.data_schema import Role
from nmtcore.errors import UserError
from nmtcore.languages import Direction
from nmtcore.readers.columns import Layout, Pair, find_columns, require_any_pair

_SPLIT_NAMES = {"train": ["train"], "valid": ["validation", "dev"], "test": ["test"]}
_RECORDS_PER_READ = 10_000
# The two calls for which TFDS's archive extractor would import TensorFlow.
_TENSORFLOW_STUB = SimpleNamespace(
    compat=SimpleNamespace(as_text=os.fsdecode), io=SimpleNamespace(gfile=SimpleNamespace(GFile=open))
)


def _find_missing_package(error: BaseException | None) -> str | None:
    """Search the chain of causes, because TFDS wraps an ImportError in its own exceptions."""
    while error:
        if isinstance(error, ModuleNotFoundError) and error.name:
            return error.name
        error = error.__cause__ or error.__context__
    return None


@functools.cache
def prepare_dataset(name: str, directory: Path) -> Any:
    """Download and prepare the dataset `name` in `directory`, and return its TFDS builder."""
    import tensorflow_datasets as tfds  # An optional dependency, and slow to import.

    # TFDS's own search for builders stops at the first missing package, before it reaches these.
    import tensorflow_datasets.translate  # noqa: F401

    try:
        builder = tfds.builder(name, data_dir=directory, file_format="array_record")
        with (
            mock.patch("tensorflow_datasets.core.download.extractor.tf", _TENSORFLOW_STUB),
            contextlib.redirect_stdout(sys.stderr),  # TFDS prints its progress, which would corrupt --json.
        ):
            builder.download_and_prepare()
    except Exception as error:  # Builders share no exception type.
        if package := _find_missing_package(error):
            raise UserError(
                f"preparing tfds:{name} needs the package {package}; install it with pip"
            ) from None
        raise UserError(f"tfds:{name} could not be prepared in {directory}: {error!s:.400}") from None
    return builder


def find_split_name(builder: Any, role: Role) -> str | None:
    split_name = next((name for name in _SPLIT_NAMES[role] if name in builder.info.splits), None)
    if split_name is None and role == "train":
        raise UserError(f"tfds:{builder.name} has no train split, only {', '.join(builder.info.splits)}")
    return split_name


def _get_texts_by_language(record: dict[str, Any]) -> dict[str, Any]:
    """Normalise the datasets' record layouts to {language: text}."""
    if "translations" in record:  # as in ted_multi_translate
        record = record["translations"]
    if {"language", "translation"} <= record.keys():
        return dict(zip(map(_decode_text, record["language"]), record["translation"], strict=True))
    if "source_language" in record:  # as in tatoeba
        return {
            _decode_text(record[f"{side}_language"]): record[f"{side}_sentence"]
            for side in ("source", "target")
        }
    return record.get("translation", record)


def _decode_text(value: bytes | str) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def read_pairs(builder: Any, split: str, direction: Direction) -> Iterator[Pair]:
    data_source = builder.as_data_source(split=split)
    name = f"tfds:{builder.name}"

    @functools.lru_cache(4096)
    def find_language_indices(languages: tuple[str, ...]) -> tuple[int, int] | None:
        return find_columns(languages, Layout(direction), name)

    def iterate_records() -> Iterator[tuple[Pair | None, tuple[str, ...]]]:
        for start in range(0, len(data_source), _RECORDS_PER_READ):
            stop = min(start + _RECORDS_PER_READ, len(data_source))
            for record in data_source.__getitems__(range(start, stop)):
                languages, texts = zip(*_get_texts_by_language(record).items(), strict=True)
                indices = find_language_indices(languages)
                pair = (_decode_text(texts[indices[0]]), _decode_text(texts[indices[1]])) if indices else None
                yield pair, languages

    return require_any_pair(iterate_records(), name, " and ".join(direction))
