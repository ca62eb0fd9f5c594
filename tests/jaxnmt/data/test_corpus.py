"""Resolving, filtering and caching the corpora of a config."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxnmt.config.data_schema import DataConfig
from jaxnmt.data import preparation, text_store
from jaxnmt.data.corpus import find_corpora, require_suffix_language
from jaxnmt.data.demo_grammar import SHOWCASE, generate_demo_splits
from jaxnmt.data.filtering import FilterStatus
from nmtcore.errors import UserError
from tests.support.builders import prepare_run, write_pairs

PAIRS = generate_demo_splits()["train"][:60]
NOISY_PAIRS = [
    *PAIRS[:40],
    ("", "Nichts."),
    ("Nothing.", " \u3000"),
    ("dog " * 300, "Hund " * 300),
    ("Yes.", "Der Hund sieht die Katze. " * 9),
    (f"  {PAIRS[0][0]} ", PAIRS[0][1].replace(" ", "  ")),
]


def prefix_keys(role, files):
    """Rename the keys `source` and `target` to, for example, `valid_source` and `valid_target`."""
    return {f"{role}_{key}": path for key, path in files.items()}


def get_training_pairs(data):
    return [
        pair for corpus in data.texts.training for pair in data.texts.get_pairs(data.get_pair_indices(corpus))
    ]


def test_dropped_pairs_are_counted_by_filter(tmp_path):
    leaked_pairs = [PAIRS[50], (PAIRS[51][0], "Anders übersetzt ist der Satz."), PAIRS[52][::-1]]
    files = write_pairs(tmp_path, NOISY_PAIRS + leaked_pairs)
    files |= prefix_keys("valid", write_pairs(tmp_path, [PAIRS[50], ("", "")], "valid"))
    files |= prefix_keys("test", write_pairs(tmp_path, PAIRS[51:53], "test"))
    _, _, data = prepare_run(tmp_path / "run", files)
    assert get_training_pairs(data) == PAIRS[:40]
    assert data.get_validation_pairs() == {("en", "de"): [PAIRS[50]]}
    assert data.describe_dropped(data.texts.training) == (
        "2 empty, 1 too long, 1 bad ratio, 1 duplicate, 3 in validation or test"
    )


def test_filters_can_be_disabled(tmp_path):
    files = write_pairs(tmp_path, NOISY_PAIRS) | {
        "max_ratio": None,
        "drop_duplicates": False,
        "max_length": 2000,
    }
    files |= prefix_keys("valid", write_pairs(tmp_path, PAIRS[50:], "valid"))
    _, _, data = prepare_run(tmp_path / "run", files)
    assert data.describe_dropped(data.texts.training) == "2 empty"


def test_held_out_sources_are_removed_from_training(tmp_path):
    pairs = [(f"source {index % 50}", f"target {index}") for index in range(200)]
    _, _, data = prepare_run(tmp_path / "run", write_pairs(tmp_path, pairs))
    train = get_training_pairs(data)
    (valid,) = data.get_validation_pairs().values()
    assert (len(train), len(valid)) == (180, 5)
    assert not dict(train).keys() & dict(valid).keys()


@settings(max_examples=15)
@given(
    pairs=st.lists(st.tuples(*[st.text("ab é\n\t🙂", max_size=6)] * 2), max_size=20),
    chunk_size=st.integers(1, 9),
)
def test_text_tokens_and_statuses_stay_aligned_for_any_chunk_size(tmp_path_factory, pairs, chunk_size):
    directory = tmp_path_factory.mktemp("store")
    pairs = [*pairs, *PAIRS[:3]]
    (directory / "a.jsonl").write_text("".join(json.dumps({"en": en, "de": de}) + "\n" for en, de in pairs))
    with pytest.MonkeyPatch.context() as patch:
        for module in (text_store, preparation):
            patch.setattr(module, "CHUNK_PAIRS", chunk_size)
        _, tokenizer, data = prepare_run(
            directory, {"corpus": directory / "a.jsonl", "source_lang": "en", "target_lang": "de"}
        )
    normalized_pairs = [tuple(" ".join(text.split()) for text in pair) for pair in pairs]
    for index, pair in enumerate(normalized_pairs):
        tokens = data.tokens.select(np.array([index]))
        assert (
            tuple(tokenizer.decode(side.gather_ids().tolist()) for side in (tokens.source, tokens.target))
            == pair
        )
        assert tuple(" ".join(text.split()) for text in data.texts.get_pairs(np.array([index]))[0]) == pair
        assert (data.statuses[index] == FilterStatus.empty) == (not all(pair))
        if data.statuses[index] not in (FilterStatus.empty, FilterStatus.bad_ratio):
            assert (data.statuses[index] == FilterStatus.duplicate) == (pair in normalized_pairs[:index])


def test_cache_is_reused_until_the_corpus_or_the_tokenizer_changes(tmp_path):
    files = write_pairs(tmp_path, PAIRS)
    cache_path = tmp_path / "run/store"
    entries = set()

    def list_rebuilt_entries(**sections):
        """Prepare the run, and return the kinds of the cache entries that were written."""
        prepare_run(cache_path.parent, files, **sections)
        previous_entries = set(entries)
        entries.clear()
        entries.update((path.name, path.stat().st_mtime_ns) for path in cache_path.iterdir())
        assert len(entries) == 3
        return sorted(name.partition("-")[0] for name, _ in entries - previous_entries)

    assert list_rebuilt_entries() == ["text", "tokenizer", "tokens"]
    assert list_rebuilt_entries(train={"seed": 1}) == []
    files["source"].touch()
    assert list_rebuilt_entries() == ["text"]
    original_stat = files["source"].stat()
    files["source"].write_text(files["source"].read_text().replace("dog", "hog"))
    os.utime(files["source"], ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert list_rebuilt_entries() == ["text", "tokenizer", "tokens"]
    assert list_rebuilt_entries(tokenizer={"pieces": 400}) == ["tokenizer", "tokens"]


@pytest.mark.parametrize(
    ("pairs", "expected_message"),
    [
        ([], "no pair with text"),
        ([("a", "")], "no pair with text"),
        (PAIRS[:1], "too few"),
        (NOISY_PAIRS[42:43], "1 too long"),
    ],
)
def test_corpus_without_usable_pairs_is_rejected_with_its_cause(tmp_path, pairs, expected_message):
    with pytest.raises(UserError, match=expected_message):
        prepare_run(tmp_path / "run", write_pairs(tmp_path, pairs))


@pytest.mark.parametrize(
    "name", ["train.de", "train.en-de.de.gz", "TRAIN.DE", "train.de.txt.xz", "dev.en-de.de.xml"]
)
def test_language_is_inferred_from_the_file_suffix(name):
    assert require_suffix_language(Path(name), "--source-lang") == "de"


@pytest.mark.parametrize("name", ["source.txt", "train.src", "corpus", "train.english"])
def test_file_name_without_a_language_suffix_requires_the_flag(name):
    with pytest.raises(UserError, match="--source-lang"):
        require_suffix_language(Path(name), "--source-lang")


def test_several_corpora_share_the_validation_set_of_their_direction(tmp_path):
    corpora = [
        write_pairs(tmp_path, PAIRS, name, ("en", lang))
        for name, lang in (("a", "de"), ("b", "de"), ("c", "fr"))
    ]
    config = DataConfig(
        corpora=corpora, **prefix_keys("valid", write_pairs(tmp_path, PAIRS, "valid", ("en", "fr")))
    )
    assert [(corpus.role, corpus.direction.target) for corpus in find_corpora(config)] == [
        ("train", "de"),
        ("train", "de"),
        ("train", "fr"),
        ("valid", "fr"),
    ]


@pytest.mark.parametrize(
    ("data", "expected_message"),
    [
        ({"corpus": "a.tmx"}, "give --source-lang"),
        ({"source": "a.en", "target": "a.de", "target_lang": "de,fr"}, "has one direction"),
        ({"source": "a.tsv"}, "One file with both languages is corpus"),
        ({"corpora": [{"corpus": "a", "weight": 1}, {"corpus": "b"}]}, "every corpus a weight, or none"),
        ({"corpora": [{"corpus": "a", "wieght": 1}]}, "did you mean 'weight'"),
    ],
)
def test_invalid_data_section_is_rejected_with_its_cause(data, expected_message):
    with pytest.raises(UserError, match=expected_message):
        find_corpora(DataConfig.parse(data))


def test_two_codes_of_one_language_are_one_direction(tmp_path):
    corpora = [write_pairs(tmp_path, PAIRS, "a"), write_pairs(tmp_path, PAIRS, "b", ("eng", "deu"))]
    assert {corpus.direction for corpus in find_corpora(DataConfig(corpora=corpora))} == {("en", "de")}


def test_swapped_validation_files_are_rejected(tmp_path):
    swapped = prefix_keys("valid", write_pairs(tmp_path, PAIRS, "valid", ("de", "en")))
    with pytest.raises(UserError, match="are named de to en, but the run is en to de"):
        find_corpora(DataConfig(**write_pairs(tmp_path, PAIRS), **swapped))


def test_demo_splits_and_examples_are_disjoint():
    sources = [source for pairs in (*generate_demo_splits().values(), SHOWCASE) for source, _ in pairs]
    assert len(sources) == len(set(sources))


def test_inspect_reports_filter_counts_lengths_and_samples(command, tmp_path):
    files = write_pairs(tmp_path, [("\x1b[2J cleared", "geleert wurde es"), *NOISY_PAIRS]).values()
    report = json.loads(command("jaxnmt", "inspect", *files, "--json").assert_success().out)
    assert (report["pairs_read"], report["pairs_kept"], report["dropped"]["empty"]) == (46, 41, 2)
    assert [sum(row[side] for row in report["lengths"]) for side in ("source", "target")] == [41, 41]
    assert [sample["pair"] for sample in report["samples"]["duplicate"]] == [46]
    text = command("jaxnmt", "inspect", *files, "data.max_ratio=null").assert_success().out
    assert "46 pairs read, 42 kept" in text and "###" in text and "\\x1b[2J cleared" in text
    command(
        "jaxnmt", "inspect", tmp_path / "gone.tsv", "--source-lang", "en", "--target-lang", "de"
    ).assert_usage_error("gone.tsv")
