"""Reading datasets that tensorflow-datasets itself prepares, without network access."""

import contextlib
import importlib
import io
import json
import tarfile
from types import SimpleNamespace

import pytest
import tensorflow_datasets as tfds

from jaxnmt.config.data_schema import DataConfig
from jaxnmt.data.corpus import find_corpora
from nmtcore.errors import UserError

SENTENCES = {
    "train": [{"en": f"dog {n}", "de": f"Hund {n}", "fr": f"chien à {n}"} for n in range(30)],
    "validation": [{"en": "cat", "de": "Katze", "fr": "chat"}],
}


class ToyPairs(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")
    BUILDER_CONFIGS = [tfds.core.BuilderConfig(name="de-en")]
    code_path = None

    def _info(self):
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.Translation(["de", "en"]))

    def _split_generators(self, _):
        return {split: self._generate_examples(split) for split in SENTENCES}

    def _generate_examples(self, split):
        return enumerate(
            {"de": translations["de"], "en": translations["en"]} for translations in SENTENCES[split]
        )


class ToyMultilingual(ToyPairs):
    BUILDER_CONFIGS = []

    def _info(self):
        translations = tfds.features.TranslationVariableLanguages(["de", "en", "fr"])
        return tfds.core.DatasetInfo(
            builder=self, features=tfds.features.FeaturesDict({"translations": translations})
        )

    def _generate_examples(self, split):
        return enumerate({"translations": translations} for translations in SENTENCES[split])


class ToyDependency(ToyPairs):
    BUILDER_CONFIGS = []

    def _generate_examples(self, split):
        try:
            return importlib.import_module("absent_package").generate(split)
        except ImportError as error:
            raise RuntimeError("wrapped, as TFDS's extractor does") from error


@pytest.fixture(autouse=True)
def disable_network(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("NMT_DATA", str(tmp_path_factory.getbasetemp()))
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)


def read_corpora(**data):
    return {
        (corpus.role, corpus.direction): sorted(corpus.read()) for corpus in find_corpora(DataConfig(**data))
    }


def get_expected_pairs(source, target):
    return {
        (role, (source, target)): sorted(
            (translations[source], translations[target]) for translations in SENTENCES[split]
        )
        for role, split in (("train", "train"), ("valid", "validation"))
    }


def test_languages_default_to_the_builder_config_name():
    assert read_corpora(dataset="tfds:toy_pairs/de-en") == get_expected_pairs("de", "en")
    assert read_corpora(
        dataset="tfds:toy_pairs/de-en", source_lang="en", target_lang="de"
    ) == get_expected_pairs("en", "de")


def test_multilingual_dataset_yields_each_requested_direction():
    actual = read_corpora(dataset="tfds:toy_multilingual", source_lang="en", target_lang="de,fr")
    assert actual == get_expected_pairs("en", "de") | get_expected_pairs("en", "fr")


def create_archive(files):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:gz") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(text.encode())
            archive.addfile(member, io.BytesIO(text.encode()))
    return content.getvalue()


def test_the_wmt14_recipe_is_prepared_from_archives(command, monkeypatch):
    def create_sides(stem, number):
        return {f"{stem}.en": f"The dog {number} runs.\n", f"{stem}.de": f"Der Hund {number} läuft.\n"}

    archives = {
        "training-parallel-europarl-v7.tgz": create_sides("training/europarl-v7.de-en", 1),
        "training-parallel-commoncrawl.tgz": create_sides("commoncrawl.de-en", 2),
        "training-parallel-nc-v9.tgz": create_sides("training/news-commentary-v9.de-en", 3),
        "dev.tgz": create_sides("dev/newstest2013", 4)
        | {
            "dev/newstest2014-deen-src.de.sgm": '<seg id="1">Eine Katze.</seg>\n',
            "dev/newstest2014-deen-ref.en.sgm": '<seg id="1">A cat.</seg>\n',
        },
    }

    def open_url(url, **_):
        content = create_archive(archives[url.rpartition("/")[2]])
        return contextlib.nullcontext((SimpleNamespace(url=url, headers={}), [content]))

    monkeypatch.setattr("tensorflow_datasets.core.download.downloader._open_url", open_url)
    # The published checksums are those of the real archives.
    monkeypatch.setattr(
        tfds.download.DownloadManager, "_register_or_validate_checksums", lambda *_, **__: None
    )
    report = json.loads(command("jaxnmt", "inspect", "--config", "wmt14_base", "--json").assert_success().out)
    assert report["pairs_kept"] == 3
    assert read_corpora(dataset="tfds:wmt14_translate/de-en", source_lang="en", target_lang="de") == {
        ("train", ("en", "de")): [(f"The dog {n} runs.", f"Der Hund {n} läuft.") for n in (1, 2, 3)],
        ("valid", ("en", "de")): [("The dog 4 runs.", "Der Hund 4 läuft.")],
        ("test", ("en", "de")): [("A cat.", "Eine Katze.")],
    }


def test_missing_builder_dependency_is_reported():
    with pytest.raises(UserError, match="needs the package absent_package; install it"):
        read_corpora(dataset="tfds:toy_dependency", source_lang="en", target_lang="de")


@pytest.mark.parametrize(
    ("data", "expected_message"),
    [
        ({"dataset": "tfds:toy_multilingual"}, "give --source-lang"),
        (
            {"dataset": "tfds:toy_pairs/de-en", "target_lang": "fr"},
            "no entry with both de and fr; it has de, en",
        ),
        ({"dataset": "tfds:toy_pairs/cs-en"}, "could not be prepared.*cs-en"),
    ],
)
def test_invalid_dataset_settings_are_rejected_with_their_cause(data, expected_message):
    with pytest.raises(UserError, match=expected_message):
        read_corpora(**data)
