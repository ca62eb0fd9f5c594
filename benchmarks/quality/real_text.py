"""Evaluate placeholders, glossaries and sentence splitting, with `multi30k_quick` and t5-small in int8.

    python -m benchmarks.quality.real_text [multi30k] [t5] [valid]

`valid` scores the validation sets instead of the test sets. Nothing is timed.
"""

import collections
import concurrent.futures
import re
import sys
from pathlib import Path
from typing import Any

from sacrebleu import corpus_bleu

import torchnmt
from benchmarks.serving import T5_NAME
from benchmarks.support.corpora import read_dataset, read_newstest
from benchmarks.support.term_pairs import extract_glossaries
from benchmarks.whole_path import run_command
from nmtcore import metrics
from nmtcore.inference.translator import Translator
from nmtcore.readers.pairs import Pair
from nmtcore.text.glossary import Glossary
from nmtcore.text.splitting import Splitter

OUTPUT_DIRECTORY = Path("runs/real_text")
PLACEHOLDERS = [
    "%1$s",
    "{{user.name}}",
    "https://example.org/a?b=c",
    "{0}",
    "bob@example.org",
    "%d",
    "😀",
    "10²",
    "${x}",
]
PLACEHOLDER_SENTENCE_COUNT = 200
GLOSSARY_SENTENCE_COUNT = 500
Example = tuple[Pair, dict[str, str]]  # A sentence pair and its glossary.


def format_bleu(hypotheses: list[str], pairs: list[Pair]) -> str:
    report = metrics.evaluate(hypotheses, [target for _, target in pairs], "de")
    return f"{report['bleu']:.2f} ± {report['bleu_interval']:.2f}"


def translate_sources(translator: Translator, pairs: list[Pair], **options: Any) -> list[str]:
    return [result.text for result in translator.translate([source for source, _ in pairs], **options)]


def measure_placeholders(translator: Translator, examples: list[Example]) -> None:
    """Replace one or two nouns of each source with placeholders, and count the outputs that preserve them."""
    pairs, expected_placeholders = [], []
    for index, ((source, target), glossary) in enumerate(examples[:PLACEHOLDER_SENTENCE_COUNT]):
        placeholders = [PLACEHOLDERS[(index + offset) % len(PLACEHOLDERS)] for offset in range(len(glossary))]
        for term, placeholder in zip(glossary, placeholders, strict=True):
            source = re.sub(rf"\b{term}\b", placeholder, source, count=1)
        pairs.append((source, target))
        expected_placeholders.append(placeholders)
    for text_format in ("raw", "text"):
        hypotheses = translate_sources(translator, pairs, format=text_format)
        correct_count = sum(
            all(hypothesis.count(placeholder) == 1 for placeholder in placeholders)
            for hypothesis, placeholders in zip(hypotheses, expected_placeholders, strict=True)
        )
        print(f"placeholders, {text_format}: {correct_count} of {len(pairs)} outputs have each exactly once")


def compute_term_accuracy(hypotheses: list[str], glossaries: list[dict[str, str]], template: str) -> float:
    """Return the fraction of `hypotheses` in which `template.format(term)` matches for every target term."""
    correct_count = sum(
        all(re.search(template.format(term), hypothesis) for term in glossary.values())
        for hypothesis, glossary in zip(hypotheses, glossaries, strict=True)
    )
    return correct_count / len(hypotheses)


def measure_glossaries(translator: Translator, examples: list[Example]) -> None:
    pairs, glossaries = map(list, zip(*examples[:GLOSSARY_SENTENCE_COUNT], strict=True))

    def translate_with_glossary(pair: Pair, glossary: dict[str, str]) -> str:
        return translate_sources(translator, [pair], glossary=glossary)[0]

    with concurrent.futures.ThreadPoolExecutor(
        100
    ) as pool:  # Each glossary is a call, and calls share batches.
        constrained = list(pool.map(translate_with_glossary, pairs, glossaries))
    unconstrained = translate_sources(translator, pairs)
    for condition, hypotheses in (("without", unconstrained), ("with", constrained)):
        prefix_accuracy = compute_term_accuracy(hypotheses, glossaries, r"\b{}")
        exact_accuracy = compute_term_accuracy(hypotheses, glossaries, r"\b{}\b")
        print(
            f"{condition} a glossary: {prefix_accuracy:.1%} of {len(hypotheses)} outputs have their terms "
            f"({exact_accuracy:.1%} with no suffix); BLEU {format_bleu(hypotheses, pairs)}"
        )


def measure_splitting(translator: Translator, pairs: list[Pair]) -> None:
    """Compare the formats "raw" and "text". Only lines that are split or masked are translated twice."""
    raw_hypotheses = translate_sources(translator, pairs, format="raw")
    splitter = Splitter(translator.tokenizer, translator.directions, translator.metadata.model.max_positions)
    changed_indices = [
        index
        for index, (source, _) in enumerate(pairs)
        if [segment.get_model_input() for segment in splitter.split(source, Glossary())] != [source]
    ]
    changed_pairs = [pairs[index] for index in changed_indices]
    changed_hypotheses = translate_sources(translator, changed_pairs)
    text_hypotheses = list(raw_hypotheses)
    for index, hypothesis in zip(changed_indices, changed_hypotheses, strict=True):
        text_hypotheses[index] = hypothesis
    print(f"raw: BLEU {format_bleu(raw_hypotheses, pairs)}; text: {format_bleu(text_hypotheses, pairs)}")
    references = [[target for _, target in changed_pairs]]
    raw_bleu = corpus_bleu([raw_hypotheses[index] for index in changed_indices], references).score
    text_bleu = corpus_bleu(changed_hypotheses, references).score
    print(f"on the {len(changed_indices)} lines that are split or masked: {raw_bleu:.1f} and {text_bleu:.1f}")


def measure_restored_letters(translator: Translator, pairs: list[Pair]) -> None:
    """Check each restored initial Ä or Ö, where the references contain exactly one of the two spellings."""
    results = translator.translate([source for source, _ in pairs])
    reference_words = {word.lower() for _, target in pairs for word in re.findall(r"\w+", target)}
    restored = [word.lower() for result in results for word in re.findall(r"\b[ÄÖ]\w+", result.text)]
    swapped = {word: {"ä": "ö", "ö": "ä"}[word[0]] + word[1:] for word in restored}
    checked = [word for word in restored if (word in reference_words) != (swapped[word] in reference_words)]
    errors = [word for word in checked if word not in reference_words]
    print(f"restored letters: {len(restored)} words, {len(checked)} checked, {len(errors)} wrong: {errors}")
    print(f"not checked: {sorted(set(restored) - set(checked))}")
    # A word that lost its first letter is the suffix of a reference word, and not a reference word itself.
    suffixes = {word[1:] for word in reference_words if word[0] in "äö" and len(word) > 3} - reference_words
    truncated = [word for result in results for word in re.findall(r"\w+", result.text) if word in suffixes]
    warning_counts = collections.Counter(code for result in results for code in result.warnings)
    print(f"words without their first letter: {truncated}")
    print(f"warnings in {len(pairs):,} lines: {dict(warning_counts)}")


def evaluate_model(name: str, use_validation_set: bool) -> None:
    if name == "multi30k":
        model_directory = Path("runs/multi30k_quick/model")
        jaxnmt_arguments = ["train", "--config", "multi30k_quick", "--out", model_directory.parent]
        train_pairs, valid_pairs, test_pairs = read_dataset(
            "multi30k", ["train", "valid", "test"], ("en", "de")
        )
    else:
        model_directory = Path("runs/serving/t5")
        jaxnmt_arguments = ["import", T5_NAME, "--out", model_directory]
        train_pairs, valid_pairs, test_pairs = [], read_newstest(2013), read_newstest(2014)
    if not model_directory.exists():
        run_command("jaxnmt", *jaxnmt_arguments)
    export_path = OUTPUT_DIRECTORY / f"{name}.pt"
    run_command("torchnmt", "export", model_directory, "--int8", "--out", export_path)
    translator = torchnmt.load(export_path)

    pairs = valid_pairs if use_validation_set else test_pairs
    glossaries = extract_glossaries(pairs, train_pairs + valid_pairs + test_pairs)
    examples = [(pair, glossary) for pair, glossary in zip(pairs, glossaries, strict=True) if glossary]
    print(f"\n# {name}", flush=True)
    measure_placeholders(translator, examples)
    measure_glossaries(translator, examples)
    if name == "t5":
        measure_splitting(translator, pairs)
        measure_restored_letters(translator, valid_pairs)


def main(arguments: list[str]) -> None:
    OUTPUT_DIRECTORY.mkdir(parents=True, exist_ok=True)
    for name in [argument for argument in arguments if argument != "valid"] or ["multi30k", "t5"]:
        evaluate_model(name, use_validation_set="valid" in arguments)


if __name__ == "__main__":
    main(sys.argv[1:])
