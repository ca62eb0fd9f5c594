import pytest

from jaxnmt.config.automatic_recipe import CorpusSize, fit_recipe
from jaxnmt.config.overrides import apply_overrides, parse_overrides
from jaxnmt.config.recipes import list_shipped_recipes, read_recipe
from nmtcore.errors import UserError

CORPUS_OVERRIDES = ["data.source=a.en", "data.target=a.de"]


def load_config(recipe, *overrides):
    return apply_overrides(read_recipe(str(recipe)), parse_overrides(overrides))


@pytest.mark.parametrize("name", list_shipped_recipes())
def test_every_shipped_recipe_accepts_corpus_overrides(name):
    init_overrides = ["adapt.init=t5"] if name == "adapt" else []
    data = load_config(name, *CORPUS_OVERRIDES, *init_overrides).data
    assert (data.dataset, data.source_lang, data.source.name) == (None, None, "a.en")


def test_overrides_are_converted_to_field_types():
    overrides = [
        "optimizer.learning_rate=3e-4",
        "train.patience=null",
        "model.tie_output=false",
        "train.steps=7",
    ]
    config = load_config("demo", *overrides)
    assert (config.optimizer.learning_rate, config.train.patience) == (3e-4, None)
    assert (config.model.tie_output, config.train.steps, config.model.width) == (False, 7, 64)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.stpes=3", "unknown key 'train.stpes'; did you mean 'train.steps'"),
        ("train.dropout=0.1", "did you mean 'model.dropout'"),
        ("steps=3", "did you mean 'train.steps'"),
        ("trian.steps=3", "did you mean 'train'"),
        ("train.steps=many", "train.steps: .*integer.*'many'"),
        ("train.steps", "write key.path=value"),
        ("optimizer.learning_rate=nan", "finite"),
        ("model.heads=5", "width 64 is not a multiple of heads 5"),
        ("data.dataset=iwslt", "did you mean 'iwslt17'"),
        ("tokenizer.pieces=80001", "less than or equal to 80000"),
        ("data.valid_source=v.en", "valid_source and valid_target go together"),
    ],
)
def test_invalid_override_is_rejected_with_its_cause(override, message):
    with pytest.raises(UserError, match=message):
        load_config("demo", override)


def test_yaml_with_bom_crlf_bare_no_and_empty_section_is_parsed(tmp_path):
    path = tmp_path / "mine.yaml"
    text = "data:\r\n  source: a\r\n  target: b\r\n  target_lang: no\r\nmodel:\r\n  gated: yes\r\ntrain:\r\n"
    path.write_bytes((text + "optimizer: {learning_rate: 1e-4}\r\n").encode("utf-8-sig"))
    config = load_config(path)
    assert (config.data.target_lang, config.model.gated, config.optimizer.learning_rate) == (
        "no",
        True,
        1e-4,
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: {steps: 1}\ntrain: {seed: 2}\n", "'train' appears twice"),
        ("a: [", "not valid YAML"),
        ("- a", "sections"),
    ],
)
def test_invalid_yaml_is_rejected(tmp_path, text, message):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_config(tmp_path / "bad.yaml")


def test_unknown_recipe_error_suggests_the_nearest_name():
    with pytest.raises(UserError, match="did you mean 'multi30k_quick'"):
        load_config("multi30k-quick")


@pytest.mark.parametrize(
    ("pair_count", "expected_name"),
    [(50, "small"), (30_000, "small"), (500_000, "medium"), (3_000_000, "large")],
)
def test_corpus_size_selects_the_recipe_and_its_schedule(pair_count, expected_name):
    name, recipe = fit_recipe(CorpusSize(pair_count, 36 * pair_count, alphabet_size=80, language_count=2))
    config = apply_overrides(recipe, parse_overrides(CORPUS_OVERRIDES))
    assert name == expected_name
    assert max(config.optimizer.warmup, config.train.validate_every) <= config.train.steps / 10


def test_vocabulary_size_grows_with_language_count_up_to_the_maximum():
    sizes = [CorpusSize(10**7, 1e9, alphabet_size=80, language_count=count) for count in (2, 3, 40)]
    assert [fit_recipe(size)[1]["tokenizer"]["pieces"] for size in sizes] == [32_000, 48_000, 80_000]
