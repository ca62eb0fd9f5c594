"""Sampling, augmentation and resuming in the DataLoader."""

import itertools
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxnmt.config.data_schema import AugmentConfig
from jaxnmt.config.recipes import read_recipe
from jaxnmt.data import mixing
from jaxnmt.data.demo_grammar import generate_demo_splits
from jaxnmt.data.loader import DataLoader, LoaderPosition, prefetch
from jaxnmt.data.mixing import CorpusSampler
from jaxnmt.data.packing import BatchPacker
from jaxnmt.data.wordnet import read_synonyms
from nmtcore.errors import UserError
from tests.support.builders import prepare_run, write_pairs

PAIRS = generate_demo_splits()["train"][:440]
WORDNET = AugmentConfig().wordnet
needs_wordnet = pytest.mark.skipif(not WORDNET.exists(), reason="needs WordNet (Debian's wordnet-base)")


def create_loader(directory, data, **sections):
    config, tokenizer, prepared = prepare_run(directory / "run", data, **sections)
    return DataLoader(prepared, tokenizer, config, BatchPacker(0, config.train.batch_tokens)), tokenizer


def decode_windows(directory, pairs=PAIRS, languages=("en", "de"), **augment):
    """Return the first window's (decoded pairs, target token count), without and with `augment`."""
    results = []
    for section in ({}, augment):
        loader, tokenizer = create_loader(
            directory, write_pairs(directory, pairs, languages=languages), augment=section
        )
        window = loader.load_window(0, 0)[0]
        sides = (
            np.split(side.gather_ids(), side.lengths.cumsum()[:-1]) for side in (window.source, window.target)
        )
        texts = [tuple(tokenizer.decode(ids.tolist()) for ids in pair) for pair in zip(*sides, strict=True)]
        results.append((texts, window.target.lengths.sum()))
    return results


def test_half_of_the_pairs_are_reversed_in_the_first_epochs_only(tmp_path):
    (plain, _), (augmented, _) = decode_windows(tmp_path, reversed_epochs=1)
    reversed_pairs = set(augmented) - set(plain)
    assert len(reversed_pairs) == len(plain) // 2
    assert sorted(pair[::-1] if pair in reversed_pairs else pair for pair in augmented) == sorted(plain)
    data = write_pairs(tmp_path, PAIRS)
    loaders = [create_loader(tmp_path, data, augment={"reversed_epochs": count})[0] for count in (0, 1)]
    second_epoch_windows = [loader.load_window(1, 0)[0] for loader in loaders]
    np.testing.assert_array_equal(*(window.target.gather_ids() for window in second_epoch_windows))


@given(
    sizes=st.lists(st.integers(1, 60), min_size=1, max_size=3),
    weights=st.lists(st.integers(1, 9), min_size=3, max_size=3),
)
def test_corpora_are_sampled_by_weight_without_replacement_in_each_pass(sizes, weights):
    sampling_weights = np.array(weights[: len(sizes)]) / sum(weights[: len(sizes)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mixing, "WINDOW_PAIRS", 25)
        sampler = CorpusSampler([np.arange(size) for size in sizes], sampling_weights, seed=0)
    windows = [
        sampler.sample_window(epoch, window)
        for epoch in range(3)
        for window in range(sampler.windows_per_epoch)
    ]
    for size, weight, sampled in zip(
        sizes, sampling_weights, map(np.concatenate, zip(*windows, strict=True)), strict=True
    ):
        assert abs(len(sampled) / 3 - weight * sum(sizes)) <= 1
        passes = [sampled[start : start + size].tolist() for start in range(0, len(sampled), size)]
        assert all(len(set(indices)) == len(indices) for indices in passes)
        assert size < 10 or len(sampled) < 2 * size or passes[0] != passes[1]


@pytest.mark.parametrize(
    ("weights", "temperature", "expected"),
    [((None, None), 1, 0.1), ((None, None), 2, 0.25), ((1, 4), 1, 0.8)],
)
def test_weights_and_temperature_set_the_sampling_probabilities(tmp_path, weights, temperature, expected):
    corpora = [
        write_pairs(tmp_path, pairs, name) | {"weight": weight}
        for name, pairs, weight in zip("ab", (PAIRS[:360], PAIRS[360:400]), weights, strict=True)
    ]
    valid = {f"valid_{key}": path for key, path in write_pairs(tmp_path, PAIRS[400:], "valid").items()}
    loader, _ = create_loader(tmp_path, {"corpora": corpora, "temperature": temperature} | valid)
    assert loader.sampling_weights == pytest.approx([1 - expected, expected])


@pytest.mark.parametrize(
    "augment", [{}, {"word_dropout": 0.1, "subword_sampling": 0.1, "casing": 0.2}], ids=["plain", "augmented"]
)
def test_loader_resumes_from_any_position(tmp_path, monkeypatch, augment):
    monkeypatch.setattr(mixing, "WINDOW_PAIRS", 150)
    loader, _ = create_loader(
        tmp_path, write_pairs(tmp_path, PAIRS), augment=augment, train={"batch_tokens": 1024}
    )
    batches = list(itertools.islice(loader.iterate_batches(LoaderPosition()), 30))
    assert {position[:2] for _, position in batches} >= {(0, 0), (0, 2), (1, 1)}
    for (_, position), expected in itertools.pairwise(batches):
        np.testing.assert_equal(next(loader.iterate_batches(position)), expected)


def test_word_dropout_deletes_source_words_at_its_rate(tmp_path):
    (plain, _), (augmented, _) = decode_windows(tmp_path, word_dropout=0.1)
    assert [target for _, target in augmented] == [target for _, target in plain]
    word_counts = [sum(len(source.split()) for source, _ in pairs) for pairs in (plain, augmented)]
    assert word_counts[1] / word_counts[0] == pytest.approx(0.9, abs=0.02)


def test_subword_sampling_encodes_the_same_text_in_more_pieces(tmp_path):
    (plain, plain_count), (augmented, augmented_count) = decode_windows(tmp_path, subword_sampling=0.2)
    assert augmented == plain
    assert 1.1 < augmented_count / plain_count < 1.4


def test_casing_changes_the_target_only_for_an_uppercase_source(tmp_path):
    (plain, _), (augmented, _) = decode_windows(tmp_path, casing=0.3)
    is_modified = [old_pair != new_pair for old_pair, new_pair in zip(plain, augmented, strict=True)]
    assert np.mean(is_modified) == pytest.approx(0.3, abs=0.07)
    for (source, target), (new_source, new_target) in zip(plain, augmented, strict=True):
        assert new_source.lower() == source.lower()
        assert new_target == (target.upper() if new_source.isupper() else target)


def test_augmentation_never_exceeds_max_length(tmp_path):
    data = write_pairs(tmp_path, PAIRS) | {"max_length": 25}
    plain, recased = (
        create_loader(tmp_path, data, augment={"casing": rate})[0].load_window(0, 0)[0] for rate in (0, 1)
    )
    assert len(recased) == len(plain) and recased.lengths.max() <= 25


@needs_wordnet
def test_synonyms_come_from_wordnet_and_change_only_the_english_side(tmp_path):
    synonyms = read_synonyms(WORDNET)
    assert synonyms["big"] == ["large"] and "automobile" in synonyms["car"]
    assert not synonyms.keys() & {"are", "will", "can", "the", "his"}
    pairs = [(f"Ein big car {n}.", f"A car is big, {n}.") for n in range(40)]
    (plain, _), (augmented, _) = decode_windows(tmp_path, pairs, ("de", "en"), synonyms=1)
    assert [source for source, _ in augmented] == [source for source, _ in plain]
    assert {target.partition(",")[0] for _, target in augmented} == {
        f"{subject} is large" for subject in ("An auto", "An automobile", "A motorcar")
    }


def test_synonyms_require_wordnet_and_an_english_side(tmp_path):
    with pytest.raises(UserError, match="wordnet-base"):
        decode_windows(tmp_path, synonyms=0.1, wordnet=tmp_path)
    with pytest.raises(UserError, match="no side of the corpus is English"):
        decode_windows(tmp_path, languages=("fr", "de"), synonyms=0.1)


def test_prefetch_runs_ahead_preserves_order_and_propagates_errors():
    is_exhausted = threading.Event()

    def generate_items():
        yield from range(3)
        is_exhausted.set()
        raise UserError("no more")

    items = prefetch(generate_items(), depth=3)
    assert next(items) == 0 and is_exhausted.wait(10)
    assert [next(items), next(items)] == [1, 2]
    with pytest.raises(UserError, match="no more"):
        next(items)


@pytest.mark.parametrize("recipe", ["multi30k_quick", "iwslt17"])
def test_padding_is_under_a_tenth_of_real_batches(real_data, tmp_path, recipe):
    sections = read_recipe(recipe)
    data = sections.pop("data")
    directory = real_data(recipe.partition("_")[0])
    if xml_files := sorted(directory.glob("*.en-de.en.xml")):
        data = {
            "corpora": [
                {"source": path, "target": str(path).replace(".en.xml", ".de.xml")} for path in xml_files
            ]
        }
    loader, _ = create_loader(tmp_path, data, **sections)
    epoch = itertools.takewhile(lambda item: item[1].epoch == 0, loader.iterate_batches(LoaderPosition()))
    is_padding = np.concatenate([(side.segments == 0).ravel() for batch, _ in epoch for side in batch.sides])
    assert is_padding.mean() < 0.1
