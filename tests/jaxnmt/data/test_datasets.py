"""Dataset downloads, from an HTTP server on the loopback interface."""

import functools
import gzip
import hashlib
import http.server
import threading
import zipfile

import pytest

from jaxnmt.data import datasets
from nmtcore.errors import UserError
from nmtcore.languages import Direction


@pytest.fixture
def server_directory(tmp_path, monkeypatch):
    """The directory that the local HTTP server serves."""
    directory = tmp_path / "server_directory"
    directory.mkdir()
    for name, text in (("val.en.gz", b"a dog\n"), ("val.de.gz", b"ein Hund\n")):
        (directory / name).write_bytes(gzip.compress(text))
        monkeypatch.setitem(
            datasets.MULTI30K_SHA256, name, hashlib.sha256((directory / name).read_bytes()).hexdigest()
        )
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=directory)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(datasets, "MULTI30K_URL", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setattr(datasets, "IWSLT17_URL", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("NMT_DATA", str(tmp_path / "data"))
        yield directory
        server.shutdown()


def read_splits(name, roles, languages):
    return [list(datasets.find_split(name, role, Direction(*languages)).read()) for role in roles]


def read_multi30k_validation():
    return read_splits("multi30k", ["valid"], ("en", "de"))


def test_files_are_downloaded_once(server_directory):
    assert read_multi30k_validation() == [[("a dog", "ein Hund")]]
    for path in server_directory.iterdir():
        path.unlink()
    assert read_multi30k_validation() == [[("a dog", "ein Hund")]]


def test_failed_download_names_the_files_and_their_destination(server_directory, tmp_path):
    (server_directory / "val.de.gz").unlink()
    with pytest.raises(UserError, match=f"Put val.de.gz from .* into {tmp_path}/data/multi30k"):
        read_multi30k_validation()


def test_a_download_with_the_wrong_checksum_is_not_kept(server_directory, tmp_path):
    (server_directory / "val.en.gz").write_bytes(b"something else")
    with pytest.raises(UserError, match="wrong checksum"):
        read_multi30k_validation()
    assert not list((tmp_path / "data" / "multi30k").iterdir())


def test_existing_file_with_the_wrong_checksum_is_not_overwritten(server_directory, tmp_path):
    user_file = tmp_path / "data" / "multi30k" / "val.en.gz"
    user_file.parent.mkdir(parents=True)
    user_file.write_bytes(b"mine")
    with pytest.raises(UserError, match="wrong checksum"):
        read_multi30k_validation()
    assert user_file.read_bytes() == b"mine"


def create_iwslt_xml(*sentences):
    segments = "".join(
        f'<seg id="{segment_id}"> {text} </seg>\n' for segment_id, text in enumerate(sentences, 1)
    )
    return f'<?xml version="1.0"?>\n<mteval><srcset><doc docid="1">\n{segments}</doc></srcset></mteval>'


@pytest.mark.parametrize("other_lang", ["de", "fr"])
def test_iwslt_is_unpacked_from_its_archive_for_either_direction(server_directory, tmp_path, other_lang):
    language_pair = f"en-{other_lang}"
    (server_directory / "en" / other_lang).mkdir(parents=True)
    with zipfile.ZipFile(server_directory / "en" / other_lang / f"{language_pair}.zip", "w") as archive:
        for lang in ("en", other_lang):
            archive.writestr(
                f"{language_pair}/train.tags.{language_pair}.{lang}", f"<talkid>7</talkid>\ntrain {lang}\n"
            )
            for name in ("dev2010", "tst2010", "tst2015"):
                archive.writestr(
                    f"{language_pair}/IWSLT17.TED.{name}.{language_pair}.{lang}.xml",
                    create_iwslt_xml(f"{name} {lang}"),
                )
    for source_lang, target_lang in (("en", other_lang), (other_lang, "en")):
        assert read_splits("iwslt17", ["train", "valid", "test"], (source_lang, target_lang)) == [
            [(f"{name} {source_lang}", f"{name} {target_lang}") for name in names]
            for names in (["train"], ["dev2010"], ["tst2010", "tst2015"])
        ]


def test_missing_or_corrupt_iwslt_archive_is_reported(server_directory, tmp_path):
    with pytest.raises(UserError, match=f"Put .*en/de/en-de.zip into {tmp_path}/data/iwslt17"):
        read_splits("iwslt17", ["train"], ("en", "de"))
    (tmp_path / "data/iwslt17/en-de.zip").write_text("<html>")
    with pytest.raises(UserError, match="en-de.zip is damaged"):
        read_splits("iwslt17", ["train"], ("en", "de"))


def test_unsupported_language_pair_is_rejected():
    with pytest.raises(UserError, match="de-en, en-fr in both directions, not de to fr"):
        read_splits("iwslt17", ["train"], ("de", "fr"))
