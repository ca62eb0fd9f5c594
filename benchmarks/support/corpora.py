"""The benchmarks' datasets, as lists of sentence pairs."""

from collections.abc import Sequence

from jaxnmt.data.datasets import Role, find_split, get_data_directory
from nmtcore.languages import Direction
from nmtcore.readers.pairs import Pair, read_two_files


def read_dataset(name: str, roles: Sequence[Role], languages: tuple[str, str]) -> list[list[Pair]]:
    """Return one list of pairs for each of `roles`."""
    splits = [find_split(name, role, Direction(*languages)) for role in roles]
    return [list(split.read()) if split else [] for split in splits]


def read_newstest(year: int) -> list[Pair]:
    directory = get_data_directory() / "wmt"
    return list(read_two_files(directory / f"newstest{year}.en", directory / f"newstest{year}.de"))
