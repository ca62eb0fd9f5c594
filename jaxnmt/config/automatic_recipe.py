"""The automatic recipe: selected by corpus size, then fitted to the corpus and to the user's overrides."""

import math
from typing import NamedTuple

from jaxnmt.config.overrides import ConfigDict, get_section, merge_configs
from jaxnmt.config.recipes import read_recipe
from jaxnmt.config.schema import MAX_VOCABULARY_SIZE, Config, TrainConfig
from nmtcore.model.config import Architecture


class RecipeRule(NamedTuple):
    """Which corpus sizes select a recipe, and how its schedule scales with the corpus."""

    recipe_name: str
    max_pairs: float
    epochs: float
    min_steps: int = 300
    validation_count: int = 10


_RULES_BY_SIZE = (
    RecipeRule("small", max_pairs=100_000, epochs=30),
    RecipeRule("medium", max_pairs=2_000_000, epochs=20),
    RecipeRule("large", max_pairs=math.inf, epochs=10),
)
_FINE_TUNING_RULE = RecipeRule("adapt", max_pairs=math.inf, epochs=2, min_steps=40, validation_count=1)
_CHARACTERS_PER_TOKEN = 4  # with _FULL_VOCABULARY_SIZE pieces or more
_FULL_VOCABULARY_SIZE = 5000
_BYTE_PIECE_COUNT = 256
_WARMUP_DIVISOR = 10  # A fitted warm-up is at most train.steps divided by this.
_MIN_VALIDATION_INTERVAL = 10  # steps


def shorten_warmup(config: Config, overrides: ConfigDict, stored: Config | None) -> Config:
    """Shorten a named recipe's warm-up if an overridden `train.steps` ends before the decay would begin.

    `inverse_sqrt` does not depend on `train.steps`, so with it a short run stays a prefix of a longer one.
    """
    optimizer = config.optimizer
    steps = config.train.steps
    has_explicit_steps = "steps" in get_section(overrides, "train")
    has_explicit_warmup = "warmup" in get_section(overrides, "optimizer")
    if not has_explicit_steps or has_explicit_warmup:
        return config
    if optimizer.decay == "inverse_sqrt" or optimizer.warmup < steps:
        return config
    warmup = stored.optimizer.warmup if stored else steps // _WARMUP_DIVISOR
    return config.model_copy(update={"optimizer": optimizer.model_copy(update={"warmup": warmup})})


class CorpusSize(NamedTuple):
    pair_count: int
    character_count: float  # summed over the longer side of each pair
    alphabet_size: int  # distinct characters
    language_count: int


def _estimate_token_count(size: CorpusSize, piece_count: int) -> float:
    """Characters per token grow with the logarithm of the number of learned pieces (measured on Multi30k)."""
    learned_fraction = min(1, (piece_count - _BYTE_PIECE_COUNT) / (_FULL_VOCABULARY_SIZE - _BYTE_PIECE_COUNT))
    return size.character_count / max(1, _CHARACTERS_PER_TOKEN + 0.7 * math.log(learned_fraction))


def _round_steps(rule: RecipeRule, exact_steps: float, batch_ratio: float) -> int:
    """Round to tens or hundreds, with a minimum that falls as `batch_ratio` (actual / recipe's) rises."""
    min_steps = math.ceil(rule.min_steps / math.sqrt(max(1, batch_ratio)))
    digits = -1 if rule is _FINE_TUNING_RULE or exact_steps < rule.min_steps else -2
    return max(min_steps, int(round(exact_steps, digits)))


def _fit_intervals(
    rule: RecipeRule, defaults: TrainConfig, explicit: ConfigDict, steps: int, default_steps: int
) -> ConfigDict:
    """Return the validation, checkpoint and early-stopping keys of `train` for a run of `steps`."""

    def compute_interval(step_count: int) -> int:
        interval = max(step_count // rule.validation_count, _MIN_VALIDATION_INTERVAL)
        return min(interval, step_count, defaults.validate_every)

    interval = compute_interval(steps)
    min_keep_count: int = explicit.get("average", 1)
    keep_count: int = explicit.get("keep_checkpoints", max(defaults.keep_checkpoints, min_keep_count))
    average_count: int = explicit.get("average", min(defaults.average, keep_count))
    fitted = {
        "validate_every": interval,
        "checkpoint_every": max(1, min(interval, steps // max(2, average_count))),
        "keep_checkpoints": keep_count,
        "average": average_count,
    }
    if defaults.patience and "validate_every" not in explicit:
        # A short run validates often. That must not trigger early stopping if it resumes with more steps.
        fitted["patience"] = math.ceil(defaults.patience * max(1, compute_interval(default_steps) / interval))
    return fitted


def _fit_regularizers(
    rule: RecipeRule, recipe: ConfigDict, steps: int, epochs: float
) -> tuple[int, ConfigDict]:
    """Return `augment.reversed_epochs` and R-Drop's keys of `train`, for an explicit number of `steps`."""
    reversed_epochs = recipe["augment"]["reversed_epochs"]
    if steps < rule.min_steps or epochs < reversed_epochs:  # Too short to overfit.
        return 0, {"consistency": 0, "consistency_after": 0}
    reversed_epochs = int(reversed_epochs * min(1, epochs / rule.epochs))
    return reversed_epochs, {"consistency_after": reversed_epochs}


def _select_rule(size: CorpusSize, is_fine_tuning: bool) -> RecipeRule:
    if is_fine_tuning:
        return _FINE_TUNING_RULE
    return next(rule for rule in _RULES_BY_SIZE if size.pair_count <= rule.max_pairs)


def fit_recipe(
    size: CorpusSize, is_fine_tuning: bool = False, explicit: ConfigDict | None = None
) -> tuple[str, ConfigDict]:
    """Return the name and the values of the recipe for a corpus of `size`.

    `explicit` holds the user's overrides, already parsed. The other keys are fitted to them.
    """
    rule = _select_rule(size, is_fine_tuning)
    recipe = read_recipe(rule.recipe_name)
    defaults = TrainConfig.parse(recipe["train"])
    explicit = explicit or {}
    explicit_train = get_section(explicit, "train")
    fitted: ConfigDict = {}

    piece_count = _FULL_VOCABULARY_SIZE
    if not is_fine_tuning:
        # Chinese or Japanese alone would fill a small vocabulary with single characters.
        min_piece_count = 2 * size.alphabet_size + 300
        piece_count = max(recipe["tokenizer"]["pieces"] * max(size.language_count, 2) // 2, min_piece_count)
        fitted["tokenizer"] = {"pieces": min(piece_count, MAX_VOCABULARY_SIZE)}
        piece_count = get_section(explicit, "tokenizer").get("pieces", piece_count)

    batch_tokens = explicit_train.get("batch_tokens", defaults.batch_tokens)
    tokens_per_step = batch_tokens * explicit_train.get("accumulate", defaults.accumulate)
    steps_per_epoch = _estimate_token_count(size, piece_count) / tokens_per_step
    batch_ratio = tokens_per_step / (defaults.batch_tokens * defaults.accumulate)
    default_steps = _round_steps(rule, rule.epochs * steps_per_epoch, batch_ratio)
    steps = explicit_train.get("steps", default_steps)
    fitted["optimizer"] = {"warmup": min(steps // _WARMUP_DIVISOR, recipe["optimizer"]["warmup"])}
    fitted["train"] = {"steps": steps} | _fit_intervals(rule, defaults, explicit_train, steps, default_steps)

    if defaults.consistency:  # Reversed epochs first, then R-Drop.
        if "steps" in explicit_train:
            reversed_epochs, r_drop = _fit_regularizers(rule, recipe, steps, steps / max(1, steps_per_epoch))
            fitted = merge_configs(fitted, {"augment": {"reversed_epochs": reversed_epochs}, "train": r_drop})
        if "consistency_after" in explicit_train:  # Setting it enables R-Drop, however short the run.
            fitted["train"].pop("consistency", None)
        start_epoch = fitted["train"].get("consistency_after", defaults.consistency_after)
        fitted["train"]["consistency_after"] = max(
            start_epoch, get_section(explicit, "augment").get("reversed_epochs", 0)
        )
    return rule.recipe_name, merge_configs(recipe, fitted)


def fit_student_recipe(recipe: ConfigDict, teacher: Architecture) -> ConfigDict:
    """Return `recipe` with the student's architecture, at most as wide as `recipe` and 3/4 of `teacher`."""
    student = read_recipe("student")["model"]
    width = max(8, min(student["width"], recipe["model"]["width"], teacher.width * 3 // 4 // 8 * 8))
    student |= {
        "width": width,
        "feed_forward_width": student["feed_forward_width"] * width // student["width"],
        "encoder_layers": min(student["encoder_layers"], teacher.encoder_layers),
    }
    return merge_configs(recipe | {"model": student, "augment": {}}, {"train": {"consistency": 0}})
