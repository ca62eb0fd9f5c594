"""Synonyms from the database files of Princeton's WordNet."""

import functools
from collections.abc import Iterator
from pathlib import Path

from nmtcore.errors import UserError
from nmtcore.readers.lines import read_lines

_PARTS_OF_SPEECH = ("noun", "verb", "adj", "adv")
# WordNet has no function words, so these would match unrelated nouns and verbs of the same spelling.
_FUNCTION_WORDS = {"being", "can", "have", "may", "might", "must", "not", "there", "while", "why", "will"}


def _read_entries(path: Path) -> Iterator[list[str]]:
    return (line.split() for line in read_lines(path) if line[:1].strip())  # Skip the indented licence.


@functools.cache
def read_synonyms(directory: Path) -> dict[str, list[str]]:
    """Map each word to the words with the same most frequent sense. Rarer senses are mostly wrong."""
    file_names = [f"{prefix}.{suffix}" for prefix in ("index", "data") for suffix in _PARTS_OF_SPEECH]
    if not all((directory / name).is_file() for name in file_names):
        raise UserError(
            f"augment.synonyms needs WordNet, which is not in {directory}. "
            "Install Debian's wordnet-base, or set augment.wordnet to the directory of its index.noun"
        )
    # For each word: its number of attested senses, its part of speech, and its first synset's offset.
    primary_senses: dict[str, tuple[int, str, str]] = {}
    for part_of_speech in _PARTS_OF_SPEECH:
        for word, _, sense_count, *fields in _read_entries(directory / f"index.{part_of_speech}"):
            attested_count, first_synset = fields[-int(sense_count) - 1 :][:2]
            if word.isalpha() and len(word) > 2 and int(attested_count) > primary_senses.get(word, (0,))[0]:
                primary_senses[word] = int(attested_count), part_of_speech, first_synset
    synonyms: dict[str, list[str]] = {}
    for part_of_speech in _PARTS_OF_SPEECH:
        for synset, _, _, lemma_count, *fields in _read_entries(directory / f"data.{part_of_speech}"):
            # Proper nouns are capitalised here but not in the index, so they never match.
            lemmas = [lemma.partition("(")[0] for lemma in fields[: 2 * int(lemma_count, 16) : 2]]
            words = [
                lemma
                for lemma in lemmas
                if lemma not in _FUNCTION_WORDS
                and primary_senses.get(lemma, ())[1:] == (part_of_speech, synset)
            ]
            if len(words) > 1:
                synonyms |= {word: [synonym for synonym in words if synonym != word] for word in words}
    return synonyms
