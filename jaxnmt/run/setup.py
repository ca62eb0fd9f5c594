"""Resolves a command's recipe and overrides to a Config, and reads its corpora."""

import sys
from pathlib import Path

from jaxnmt.config.automatic_recipe import CorpusSize, fit_recipe, fit_student_recipe, shorten_warmup
from jaxnmt.config.overrides import (
    ConfigDict,
    apply_overrides,
    get_section,
    has_training_corpus,
    merge_configs,
)
from jaxnmt.config.recipes import read_recipe
from jaxnmt.config.schema import Config
from jaxnmt.data.corpus import find_corpora
from jaxnmt.data.disk_cache import DiskCache
from jaxnmt.data.preparation import PreparedData, prepare_data
from jaxnmt.data.text_store import TextStore
from jaxnmt.run import pretrained
from jaxnmt.run.directory import RunDirectory
from nmtcore.errors import UserError
from nmtcore.model.directory import ModelMetadata, load_metadata_and_tokenizer
from nmtcore.system.console import log_message


def _has_corpus_override(overrides: ConfigDict) -> bool:
    """A `target` without a `source` counts too, so that Config reports the missing file."""
    data = get_section(overrides, "data")
    return has_training_corpus(overrides) or ("target" in data and "source" not in data)


def choose_run_directory(
    recipe: str | None, output_directory: Path | None, overrides: ConfigDict
) -> RunDirectory:
    default_name = recipe or ("corpus" if _has_corpus_override(overrides) else "demo")
    return RunDirectory(output_directory or Path("runs") / Path(default_name).stem)


def _measure_corpus_size(texts: TextStore, general_share: float) -> CorpusSize:
    """Estimate the corpus size from a sample. General corpora count by `general_share`, not their size."""
    corpora = [corpus for corpus in texts.training if not corpus.general]
    alphabet: set[str] = set()
    character_count = 0.0
    for corpus in corpora:
        pairs = texts.get_pairs(texts.sample_indices(corpus, 100_000 // len(corpora) + 1))
        alphabet.update(*map("".join, pairs))
        character_count += sum(max(map(len, pair)) for pair in pairs) * corpus.size / len(pairs)
    if corpora != texts.training:
        character_count /= 1 - general_share
    languages = {language for direction in texts.directions for language in direction}
    return CorpusSize(sum(corpus.size for corpus in corpora), character_count, len(alphabet), len(languages))


def read_corpora(config: Config, cache: DiskCache) -> TextStore:
    texts = TextStore(find_corpora(config.data), cache)
    for corpus in texts.training:
        for side in texts.sides:
            byte_count = side.starts[corpus.pair_slice.stop] - side.starts[corpus.pair_slice.start]
            if byte_count == corpus.size:  # Every line is only its newline.
                raise UserError(f"{corpus.name}: there is no pair with text on both sides")
    return texts


def _load_referenced_metadata(values: ConfigDict, section_name: str, key: str) -> ModelMetadata | None:
    """The metadata of the model directory that `section_name.key` names, or None if it is unset."""
    directory = get_section(values, section_name).get(key)
    return load_metadata_and_tokenizer(Path(directory).expanduser())[0] if directory else None


def _build_config(recipe: ConfigDict, overrides: ConfigDict) -> Config:
    """`adapt.init` or `distill.teacher` determines the languages, and `adapt.init` the architecture too."""
    values = merge_configs(recipe, overrides)
    initial_model = _load_referenced_metadata(values, "adapt", "init")
    teacher = _load_referenced_metadata(values, "distill", "teacher")
    if metadata := initial_model or teacher:
        if _has_corpus_override(overrides):
            overrides = overrides | {"data": pretrained.resolve_model_languages(overrides["data"], metadata)}
        else:
            data = pretrained.resolve_model_languages(
                merge_configs(get_section(recipe, "data"), get_section(overrides, "data")), metadata
            )
            overrides = merge_configs(
                overrides, {"data": {key: data.get(key) for key in ("source_lang", "target_lang")}}
            )
        recipe = pretrained.adapt_recipe_to_model(recipe, metadata, copy_architecture=bool(initial_model))
    config = apply_overrides(recipe, overrides)
    if initial_model:
        pretrained.check_architecture(config.model, initial_model)
    return config


def _build_automatic_config(overrides: ConfigDict, cache: DiskCache) -> tuple[str, Config, TextStore]:
    # A provisional config parses the overrides, and reports errors before the corpora are read.
    provisional = _build_config(
        merge_configs(read_recipe("small"), {"train": {"keep_checkpoints": sys.maxsize}}), overrides
    )
    explicit = provisional.model_dump(
        include={name: set(get_section(overrides, name)) for name in ("train", "tokenizer", "augment")}
    )
    texts = read_corpora(provisional, cache)
    size = _measure_corpus_size(texts, provisional.data.general_share)
    name, fitted = fit_recipe(size, bool(provisional.adapt.init), explicit)
    if teacher := _load_referenced_metadata(overrides, "distill", "teacher"):
        name = "student"
        fitted = fit_student_recipe(fitted, teacher.model)
    if len(texts.directions) > 1:
        fitted.pop("augment", None)  # Reversed epochs need one direction.
    return name, _build_config(fitted, overrides), texts


def resolve_config_and_texts(
    recipe: str | None,
    overrides: ConfigDict,
    cache: DiskCache,
    run: RunDirectory | None = None,
    stored: Config | None = None,
) -> tuple[Config, TextStore]:
    """Resolve the config of any command, and read its corpora into `cache`.

    The base is the first that exists: the named `recipe`; the config of `run`, or a study's `stored` config;
    the automatic recipe; the demo. `overrides` are applied last, so they take precedence.
    """
    if run and not run.exists() and run.has_distillation_results():
        raise UserError(
            f"{run.path} holds an unfinished distillation; run `jaxnmt distill`, or choose another --out"
        )
    is_resuming = bool(stored or (run and run.exists() and run.has_checkpoints()))
    if run and run.exists() and (is_resuming or not (recipe or _has_corpus_override(overrides))):
        stored = run.read_record().config
    if recipe:
        config = shorten_warmup(_build_config(read_recipe(recipe), overrides), overrides, stored)
    elif stored:
        if stored.adapt.init and _has_corpus_override(overrides):  # adapt.init may have been deleted since.
            metadata, _ = run.load_metadata() if run else load_metadata_and_tokenizer(stored.adapt.init)
            overrides = overrides | {"data": pretrained.resolve_model_languages(overrides["data"], metadata)}
        config = apply_overrides(stored.model_dump(), overrides, is_resuming)
    elif _has_corpus_override(overrides):
        name, config, texts = _build_automatic_config(overrides, cache)
        if run:
            log_message(f"Recipe: {name}, for {config.train.steps:,} steps")
        return config, texts
    elif get_section(overrides, "adapt") or get_section(overrides, "distill"):
        raise UserError("there is nothing to train on: give --source and --target, --corpus, or data.dataset")
    else:
        config = apply_overrides(read_recipe("demo"), overrides)
    return config, read_corpora(config, cache)


def load_prepared_run(run: RunDirectory) -> tuple[Config, PreparedData]:
    """On a secondary host, load the config and the data that the primary host has prepared."""
    if not run.exists():
        raise UserError(
            f"this host cannot see {run.path.absolute()}; all hosts must share the run's directory"
        )
    config = run.read_record().config
    cache = DiskCache(run.cache.path, read_only=True)
    texts = read_corpora(config, cache)
    _, tokenizer = run.load_metadata()
    return config, prepare_data(texts, tokenizer, config.data, cache)
