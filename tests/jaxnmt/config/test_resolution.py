"""The precedence of recipe, stored config, automatic recipe and overrides."""

import json

import pytest
import yaml

from jaxnmt.cli.data_options import build_overrides
from jaxnmt.config.overrides import apply_overrides, parse_overrides
from jaxnmt.config.recipes import read_recipe
from jaxnmt.data.demo_grammar import generate_demo_splits
from jaxnmt.run.directory import RunDirectory
from jaxnmt.run.setup import resolve_config_and_texts
from jaxnmt.tuning.study import Study
from tests.support.builders import write_pairs

PAIRS = generate_demo_splits()["train"]


@pytest.fixture
def run(tmp_path):
    return RunDirectory(tmp_path / "run")


@pytest.fixture
def resolve_config(run):
    def resolve_for_run(*overrides, recipe=None, **flags):
        return resolve_config_and_texts(recipe, build_overrides(list(overrides), flags), run.cache, run)[0]

    return resolve_for_run


@pytest.fixture
def start_run(run):
    def start_with_checkpoint(*overrides, recipe=None, **flags):
        config, texts = resolve_config_and_texts(
            recipe, build_overrides([*overrides, "tokenizer.pieces=400"], flags), run.cache, run
        )
        run.start_or_resume(config, texts)
        (run.checkpoints / "1").mkdir(parents=True, exist_ok=True)
        return config

    return start_with_checkpoint


@pytest.fixture
def corpus(tmp_path):
    return write_pairs(tmp_path, PAIRS[:60])


@pytest.fixture(scope="module")
def large_corpus(tmp_path_factory):
    """40,960 pairs of 100 characters: 500 steps of 2,048 tokens per epoch."""
    return write_pairs(tmp_path_factory.mktemp("large"), [("a" * 100, "b" * 100)] * 40_960)


def write_recipe(directory, data):
    path = directory / "recipe.yaml"
    path.write_text(
        yaml.safe_dump(json.loads(json.dumps({"data": data}, default=str))).replace("'yes'", "yes")
    )
    return str(path)


@pytest.mark.parametrize("general_value", [True, "yes"])
def test_training_file_flags_keep_general_validation_and_test_entries(
    start_run, tmp_path, corpus, general_value
):
    general, replaced, valid, test = (
        write_pairs(tmp_path, PAIRS[100 * index : 100 * index + 60], f"part{index}") for index in range(1, 5)
    )
    entries = [
        general | {"general": general_value},
        replaced,
        {f"valid_{side}": path for side, path in valid.items()},
        {f"test_{side}": path for side, path in test.items()},
    ]
    config = start_run(recipe=write_recipe(tmp_path, {"corpora": entries}), **corpus)
    assert [(entry.source, entry.valid_source, entry.test_source) for entry in config.data.entries] == [
        (corpus["source"], None, None),
        (general["source"], None, None),
        (None, valid["source"], None),
        (None, None, test["source"]),
    ]
    assert start_run() == start_run(**corpus) == config


def test_general_flags_add_one_corpus_and_update_its_paths_on_resume(start_run, tmp_path, corpus):
    recipe_entry = write_pairs(tmp_path, PAIRS[100:160], "listed") | {"general": True}
    added_flags, moved_flags = (
        {f"general_{side}": path for side, path in write_pairs(tmp_path, PAIRS[200:260], name).items()}
        for name in ("added", "moved")
    )
    config = start_run(recipe=write_recipe(tmp_path, corpus | {"corpora": [recipe_entry]}), **added_flags)
    assert [entry.source.stem for entry in config.data.corpora] == ["listed", "added"]
    assert start_run(**added_flags) == config
    assert [entry.source.stem for entry in start_run(**moved_flags).data.corpora] == ["listed", "moved"]


def test_top_level_general_corpus_is_kept():
    general = ["data.source=g.en", "data.target=g.de", "data.general=yes"]
    recipe = {"data": parse_overrides(general)["data"] | {"corpora": [{"corpus": "old.tsv"}]}}
    data = apply_overrides(recipe, parse_overrides(["data.source=a.en", "data.target=a.de"])).data
    assert [(entry.source.name, entry.general) for entry in data.entries] == [("a.en", False), ("g.en", True)]
    data = apply_overrides(read_recipe("demo"), parse_overrides(general)).data
    assert (data.dataset, [entry.general for entry in data.entries]) == ("demo", [False, True])


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], (15_000, 200, 1000, 12, 12, 1.5)),
        (["train.steps=100"], (100, 10, 10, 0, 0, 0)),
        (["train.steps=7500"], (7500, 200, 750, 6, 6, 1.5)),
        (["train.steps=60000"], (60_000, 200, 1000, 12, 12, 1.5)),
        (["train.batch_tokens=32768"], (900, 90, 90, 12, 12, 1.5)),
        (["train.accumulate=10"], (1500, 150, 150, 12, 12, 1.5)),
        (["tokenizer.pieces=300"], (60_000, 200, 1000, 12, 12, 1.5)),
        (["augment.reversed_epochs=20"], (15_000, 200, 1000, 20, 20, 1.5)),
        (["train.steps=100", "optimizer.warmup=500", "train.validate_every=7"], (100, 500, 7, 0, 0, 0)),
        (
            ["train.steps=100", "augment.reversed_epochs=3", "train.consistency_after=1"],
            (100, 10, 10, 3, 1, 1.5),
        ),
    ],
)
def test_the_automatic_recipe_is_fitted_after_the_overrides(
    resolve_config, large_corpus, overrides, expected
):
    config = resolve_config(*overrides, **large_corpus)
    train = config.train
    assert expected == (
        train.steps,
        config.optimizer.warmup,
        train.validate_every,
        config.augment.reversed_epochs,
        train.consistency_after,
        train.consistency,
    )


def test_enough_checkpoints_are_saved_and_kept_for_an_explicit_average(resolve_config, corpus):
    train = resolve_config("train.average=20", "train.steps=100", **corpus).train
    assert (train.keep_checkpoints, train.checkpoint_every) == (20, 5)


def test_resuming_with_more_steps_keeps_fitted_values_and_the_early_stopping_horizon(
    resolve_config, start_run, corpus
):
    default = resolve_config(**corpus).train
    short = start_run("train.steps=20", **corpus)
    assert start_run("train.steps=20", **corpus) == short
    longer = start_run("train.steps=5000", **corpus)
    assert (longer.train.steps, longer.optimizer) == (5000, short.optimizer)
    assert longer.train.patience * longer.train.validate_every >= default.patience * default.validate_every


@pytest.mark.parametrize(
    ("recipe", "overrides", "warmup"),
    [
        ("multi30k", ["train.steps=100"], 10),
        ("multi30k", ["train.steps=300"], 200),
        ("multi30k", ["train.steps=100", "optimizer.warmup=150"], 150),
        ("demo", ["train.steps=10"], 60),
    ],
)
def test_named_recipe_warmup_is_shortened_to_fit_overridden_steps(
    resolve_config, corpus, recipe, overrides, warmup
):
    assert resolve_config(*overrides, recipe=recipe, **corpus).optimizer.warmup == warmup


@pytest.mark.parametrize("recipe", [None, "multi30k"])
def test_a_resumed_run_or_study_keeps_its_stored_warmup(start_run, tmp_path, corpus, recipe):
    start_run("train.steps=100", "optimizer.warmup=200", recipe=recipe, **corpus)
    assert start_run("train.steps=100", recipe=recipe, **corpus).optimizer.warmup == 200
    for overrides in (["optimizer.warmup=200"], []):
        study = Study(tmp_path / "study", recipe, build_overrides(["train.steps=100", *overrides], corpus))
        assert study.config.optimizer.warmup == 200
