"""Named datasets, read from the NMT_DATA directory and downloaded there if missing."""

import itertools
import os
import re
import zipfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import pooch

from jaxnmt.config.data_schema import Role
from jaxnmt.data import tfds
from jaxnmt.data.demo_grammar import generate_demo_splits
from nmtcore.errors import UserError
from nmtcore.languages import Direction
from nmtcore.readers.pairs import Pair, read_two_files
from nmtcore.system import atomic

MULTI30K_URL = "https://raw.githubusercontent.com/multi30k/dataset/a3d2e0d26b56f3846f66a952536ffed4e401d05a/data/task1/raw/"
MULTI30K_SHA256 = {
    "test_2016_flickr.de.gz": "9204244e408ccb38d2a55cfcd344df15005fc42a07a6e55ca6c52b6ababb8cc8",
    "test_2016_flickr.en.gz": "611d361c6334bc7246101d48097c13cf5c4413c5befc793cc629934359d532d9",
    "test_2016_flickr.fr.gz": "6d326e188d259fb1d04ac19eae3af956559b3a0b93d7635e56c90987c40c8b90",
    "train.de.gz": "726e39b2fa9eb9ffb6dc763fb35a179f80fae06ffc5d28b6ace5faa883de28a6",
    "train.en.gz": "d79cfa999dd4c51d2cb42499b6796d5a882c3a8a961923c25a898c90f8bbd56f",
    "train.fr.gz": "622e75069e9f4c577425c4f277116ce66e63a2401c0a2312d90073cb12379a3c",
    "val.de.gz": "f0cba2f995189cf5770f29a8a9a537a3ad3f51657ad873405082ff6863a5e75a",
    "val.en.gz": "14f7d25ddd868909a9213e361768460edcacdd6ab9d1e77b92560dc10c10dc28",
    "val.fr.gz": "ca3106f1a72390591d25f6c45cb4cd39dec4cd3f123e099748a3ce5256c160e9",
}
_MULTI30K_SPLITS = {"train": "train", "valid": "val", "test": "test_2016_flickr"}
IWSLT17_URL = "https://huggingface.co/datasets/IWSLT/iwslt2017/resolve/main/data/2017-01-trnted/texts/"
_IWSLT17_SPLITS = {
    "train": "train.tags.{}",
    "valid": "IWSLT17.TED.dev2010.{}.xml",
    "test": "IWSLT17.TED.tst20??.{}.xml",
}
_LANGUAGE_PAIRS = {
    "demo": [{"en", "de"}],
    "multi30k": [{"en", "de"}, {"en", "fr"}, {"de", "fr"}],
    "iwslt17": [{"en", "de"}, {"en", "fr"}],
}


class Split(NamedTuple):
    read: Callable[[], Iterable[Pair]]
    files: Sequence[Path] = ()
    version: object = None  # part of the cache key, for data that is not in `files`


def get_data_directory() -> Path:
    return Path(os.environ.get("NMT_DATA") or pooch.os_cache("jaxnmt")).expanduser()


def _download_file(url: str, sha256: str | None, path: Path, manual_download_hint: str) -> None:
    try:
        pooch.retrieve(url, sha256, path.name, path.parent)
    except (OSError, ValueError) as error:
        reason = "wrong checksum" if isinstance(error, ValueError) else type(error).__name__
        raise UserError(
            f"could not download {path.name} ({reason}). Put {manual_download_hint} into {path.parent}, "
            f"or point NMT_DATA at a directory that holds {path.parent.name}/"
        ) from None


def fetch_multi30k(names: Sequence[str]) -> list[Path]:
    directory = get_data_directory() / "multi30k"
    for name in names:
        if not (directory / name).exists():
            missing_names = ", ".join(name for name in names if not (directory / name).exists())
            _download_file(
                MULTI30K_URL + name,
                MULTI30K_SHA256[name],
                directory / name,
                f"{missing_names} from {MULTI30K_URL}",
            )
        # Pooch would overwrite a file with another checksum, which may be the user's.
        elif pooch.file_hash(str(directory / name)) != MULTI30K_SHA256[name]:
            raise UserError(f"{directory / name} has the wrong checksum; move it away to download it again")
    return [directory / name for name in names]


def fetch_iwslt17(role: Role, direction: Direction) -> list[Path]:
    """Return alternating source and target files. Both directions use the `en-XX` archive."""
    (other_language,) = set(direction) - {"en"}
    directory = get_data_directory() / "iwslt17"
    language_pair = f"en-{other_language}"

    def list_extracted_files() -> list[Path]:
        sides = [
            sorted(directory.glob(_IWSLT17_SPLITS[role].format(f"{language_pair}.{lang}")))
            for lang in direction
        ]
        return list(itertools.chain(*zip(*sides, strict=True))) if len(sides[0]) == len(sides[1]) else []

    if not list_extracted_files():
        path = directory / f"{language_pair}.zip"
        url = f"{IWSLT17_URL}en/{other_language}/{language_pair}.zip"
        if not path.exists():
            _download_file(url, None, path, url)
        try:
            with zipfile.ZipFile(path) as archive:
                for member in archive.namelist():
                    name = Path(member).name
                    if name.startswith(("train.tags.", "IWSLT17.")) and not (directory / name).exists():
                        atomic.write_bytes(directory / name, archive.read(member))
        except zipfile.BadZipFile as error:
            raise UserError(f"{path} is damaged ({error}); move it away to download it again") from None
        if not list_extracted_files():
            raise UserError(f"{path} has no {role} set for {direction}")
    return list_extracted_files()


def get_default_direction(name: str) -> Direction | None:
    """en to de for a built-in dataset, or the languages in a name such as `tfds:wmt14_translate/de-en`."""
    if name in _LANGUAGE_PAIRS:
        return Direction("en", "de")
    match = re.search(r"/([a-z]{2,3})-([a-z]{2,3})(:|$)", name)
    return Direction(match[1], match[2]) if match else None


def find_split(name: str, role: Role, direction: Direction) -> Split | None:
    """Return the dataset's split for `role`, downloading it if needed, or None if it has none."""
    if name.startswith("tfds:"):
        builder = tfds.prepare_dataset(name.removeprefix("tfds:"), get_data_directory() / "tfds")
        split = tfds.find_split_name(builder, role)
        return (
            Split(lambda: tfds.read_pairs(builder, split, direction), version=builder.data_dir)
            if split
            else None
        )
    if set(direction) not in _LANGUAGE_PAIRS[name]:
        supported_pairs = ", ".join("-".join(sorted(pair)) for pair in _LANGUAGE_PAIRS[name])
        raise UserError(f"{name} translates {supported_pairs} in both directions, not {direction}")
    if name == "demo":
        pairs = [
            (en, de) if direction.source == "en" else (de, en) for en, de in generate_demo_splits()[role]
        ]
        return Split(lambda: pairs, version=pairs)
    if name == "multi30k":
        files = fetch_multi30k([f"{_MULTI30K_SPLITS[role]}.{lang}.gz" for lang in direction])
    else:
        files = fetch_iwslt17(role, direction)
    return Split(lambda: itertools.chain(*map(read_two_files, files[::2], files[1::2])), files)
