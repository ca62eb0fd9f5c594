"""Applying flags and `key.path=value` overrides to a recipe, to build a Config."""

from collections.abc import Iterable, Mapping
from typing import Any

import pydantic

from jaxnmt.config.data_schema import INHERITED_KEYS, TRAINING_KEYS, CorpusConfig
from jaxnmt.config.redaction import parse_with_redaction, redact_urls
from jaxnmt.config.schema import Config
from nmtcore.errors import UserError

ConfigDict = dict[str, Any]


def parse_overrides(overrides: Iterable[str]) -> ConfigDict:
    """Convert `key.path=value` strings to a nested dict."""
    values: ConfigDict = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or ":/" in key:
            raise UserError(
                f"'{redact_urls(override)}' is not an override; write key.path=value, as in train.steps=100"
            )
        # Values stay strings: Config converts them.
        nested: Any = None if text in ("null", "") else text
        for part in reversed(key.split(".")):
            nested = {part: nested}
        values = merge_configs(values, nested)
    return values


def get_section(values: ConfigDict, name: str) -> ConfigDict:
    """Return the section `name`, or {} if it is absent or not a dict, which Config rejects later."""
    return values[name] if isinstance(values.get(name), dict) else {}


def merge_configs(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> ConfigDict:
    """Merge recursively. Values in `overrides` take precedence."""
    merged = dict(base)
    for key, value in overrides.items():
        is_nested = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = merge_configs(merged[key], value) if is_nested else value
    return merged


def _parse_corpus(entry: object) -> CorpusConfig | None:
    """Parse `entry`, or return None. Raw values are strings (`general: yes`), so cannot be tested."""
    try:
        return CorpusConfig.model_validate(entry)
    except pydantic.ValidationError:
        return None  # The entry is kept, so that Config reports the error.


def _is_in_domain_corpus(entry: object) -> bool:
    corpus = _parse_corpus(entry)
    return corpus is not None and corpus.has_training_data and not corpus.general


def _list_corpora(data: ConfigDict) -> list[Any]:
    corpora = data.get("corpora") or ()
    if not isinstance(corpora, list | tuple):
        raise UserError("data.corpora must be a list in a recipe file; an override cannot set its entries")
    return list(corpora)


def _move_general_to_corpora(data: ConfigDict) -> ConfigDict:
    """If the `data` section is itself marked `general`, move that corpus into `data.corpora`."""
    keys = [key for key in CorpusConfig.model_fields if key in data]
    entry = {key: data[key] for key in keys}
    if not ((corpus := _parse_corpus(entry)) and corpus.general and corpus.has_training_data):
        return data
    remaining = {key: value for key, value in data.items() if key in INHERITED_KEYS or key not in keys}
    return remaining | {"corpora": [entry, *_list_corpora(data)]}


def has_training_corpus(overrides: ConfigDict) -> bool:
    """Whether `overrides` name an in-domain training corpus. General corpora do not count."""
    data = _move_general_to_corpora(get_section(overrides, "data"))
    has_top_level_corpus = any(data.get(key) for key in TRAINING_KEYS if key != "corpora")
    return has_top_level_corpus or any(map(_is_in_domain_corpus, _list_corpora(data)))


def _merge_data(base: ConfigDict, overrides: ConfigDict, is_resuming: bool) -> ConfigDict:
    """Merge `data` sections. In-domain training corpora replace those in `base`; other entries are added."""
    overrides = _move_general_to_corpora(overrides)
    replacements = [entry for entry in _list_corpora(overrides) if _is_in_domain_corpus(entry)]
    additions = [entry for entry in _list_corpora(overrides) if entry not in replacements]
    corpora = _list_corpora(base)
    if has_training_corpus({"data": overrides}):
        base = _move_general_to_corpora(base)
        corpora = _list_corpora(base)
        # The order is part of the corpus checksum that a resumed run must match.
        index = next((index for index, entry in enumerate(corpora) if _is_in_domain_corpus(entry)), 0)
        corpora[index:] = replacements + [
            entry for entry in corpora[index:] if not _is_in_domain_corpus(entry)
        ]
        replaced_keys = {*TRAINING_KEYS, "target"}
        if overrides.get("source"):
            replaced_keys -= {"source", "target"}
        if base.get("dataset") and not overrides.get("dataset"):  # Drop the old dataset's languages too.
            replaced_keys |= {"source_lang", "target_lang"}
        base = {key: value for key, value in base.items() if key not in replaced_keys}
    for entry in additions:
        existing_corpora = list(map(_parse_corpus, corpora))
        if (corpus := _parse_corpus(entry)) and corpus in existing_corpora:
            continue
        general_indices = [
            index
            for index, existing in enumerate(existing_corpora)
            if existing and existing.general and existing.has_training_data
        ]
        if is_resuming and general_indices:  # A resumed run cannot gain a corpus, so its files have moved.
            corpora[general_indices[-1]] = entry
        else:
            corpora.append(entry)
    return merge_configs(base, overrides) | {"corpora": corpora}


def apply_overrides(recipe: ConfigDict, overrides: ConfigDict, is_resuming: bool = False) -> Config:
    """Apply `overrides` to `recipe`, which is the stored config of a run or study if `is_resuming`."""
    values = merge_configs(recipe, overrides)
    if all(isinstance(layer.get("data", {}), dict) for layer in (recipe, overrides)):
        values["data"] = _merge_data(get_section(recipe, "data"), get_section(overrides, "data"), is_resuming)
    return parse_with_redaction(Config, values)
