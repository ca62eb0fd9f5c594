"""The languages and architecture that a run inherits from `adapt.init` or `distill.teacher`."""

from pathlib import Path

from jaxnmt.config.data_schema import DataConfig
from jaxnmt.config.overrides import ConfigDict, get_section, merge_configs
from jaxnmt.data.corpus import get_suffix_language
from jaxnmt.data.text_store import TextStore
from nmtcore.errors import UserError
from nmtcore.languages import Direction, is_language, match_languages
from nmtcore.model.config import Architecture
from nmtcore.model.directory import ModelMetadata

DROPOUT_KEYS = {"dropout", "attention_dropout"}  # These may change without invalidating the weights.


def _describe_directions(metadata: ModelMetadata) -> str:
    return f"the model translates {', '.join(map(str, metadata.directions))}"


def resolve_model_languages(data: ConfigDict, metadata: ModelMetadata) -> ConfigDict:
    """Return `data` with `source_lang` and `target_lang` as the model spells them, inferred if unset."""
    languages: dict[str, str] = {}
    for side in Direction._fields:
        suffix = get_suffix_language(Path(data[side])) if data.get(side) else ""
        setting = data.get(f"{side}_lang") or (suffix if is_language(suffix) else "")
        corpus_codes = setting if isinstance(setting, list) else list(filter(None, str(setting).split(",")))
        model_codes = list(dict.fromkeys(getattr(direction, side) for direction in metadata.directions))
        for code in corpus_codes:
            if not match_languages(code, model_codes):
                raise UserError(
                    f"{_describe_directions(metadata)}, but the corpus's {side} language is '{code:.20}'"
                )
        if corpus_codes:
            languages[f"{side}_lang"] = ",".join(
                match_languages(code, model_codes)[0] for code in corpus_codes
            )
        elif len(model_codes) == 1:
            languages[f"{side}_lang"] = model_codes[0]
    return data | languages


def check_directions(texts: TextStore, metadata: ModelMetadata) -> None:
    for direction in texts.directions:
        if direction not in map(Direction.canonicalize, metadata.directions):
            raise UserError(f"{_describe_directions(metadata)}, not {direction}")


def adapt_recipe_to_model(recipe: ConfigDict, metadata: ModelMetadata, copy_architecture: bool) -> ConfigDict:
    """Fit the default `data.max_length` to the model's limit, and disable `augment.reversed_epochs`.

    With `copy_architecture`, the `model` section is the model's too, except for the recipe's dropout rates.
    """
    if copy_architecture:
        dropout_rates = {
            key: value for key, value in get_section(recipe, "model").items() if key in DROPOUT_KEYS
        }
        recipe = recipe | {
            "model": metadata.model.model_dump(include=set(Architecture.model_fields)) | dropout_rates
        }
    max_length = min(metadata.model.max_positions, DataConfig.model_fields["max_length"].default)
    recipe = merge_configs({"data": {"max_length": max_length}}, recipe)
    return merge_configs(recipe, {"augment": {"reversed_epochs": 0}})


def check_architecture(architecture: Architecture, metadata: ModelMetadata) -> None:
    """Raise a UserError if `architecture` differs from the pretrained model's, except in dropout."""
    for key, value in architecture.model_dump(exclude=DROPOUT_KEYS).items():
        expected = getattr(metadata.model, key)
        if value != expected:
            raise UserError(
                f"model.{key} cannot be {value}: the model that the run starts from has {expected}"
            )
