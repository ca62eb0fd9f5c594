"""The public text-level API over either twin's Engine: translation, scoring and attention maps."""

import contextlib
import functools
import itertools
import math
import re
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nmtcore.errors import UserError
from nmtcore.inference.attention_maps import MAX_TOKENS, AttentionMaps, group_words
from nmtcore.inference.budget import Budget
from nmtcore.inference.engine import Engine
from nmtcore.inference.jobs import Job, JobItem, Runner, ScoreJob, SearchJob
from nmtcore.inference.search_options import SearchOptions
from nmtcore.inference.sentence_translator import SentenceTranslator
from nmtcore.languages import Direction, choose_source, choose_target
from nmtcore.model.directory import ModelMetadata, restrict_to_target
from nmtcore.model.origin import ModelOrigin
from nmtcore.model.tokenizer import Tokenizer
from nmtcore.readers.pairs import MissingLanguageError
from nmtcore.text.document import Document, Format, Translation
from nmtcore.text.glossary import Glossary
from nmtcore.text.html_reading import Passage, read_html
from nmtcore.text.invisible import remove_hyphenation_markup, remove_invisible
from nmtcore.text.sentence import Sentence
from nmtcore.text.splitting import Splitter
from nmtcore.text.words import apply_edits

_MAX_CACHED_TRANSLATORS = 256  # A model of a language group accepts any code that a client sends.
_SURROGATE = re.compile(r"[\ud800-\udfff]")


class InvalidTextError(UserError):
    """The input text at the 0-based `index` cannot be processed, for `reason`."""

    def __init__(self, index: int, reason: str) -> None:
        super().__init__(f"text {index + 1} {reason}")
        self.index, self.reason = index, reason


class Translator:
    """A loaded model, as `jaxnmt.load` and `torchnmt.load` return it.

    Attributes:
        directions: The (source, target) language pairs that it translates.
        target_langs: The distinct target languages of `directions`.
        origin: The name and the SHA-256 checksum of the file that `torchnmt.load` read; otherwise None.
    """

    def __init__(
        self, engine: Engine, metadata: ModelMetadata, tokenizer: Tokenizer, origin: ModelOrigin | None = None
    ) -> None:
        self.origin = origin
        self.engine, self.metadata, self.tokenizer = engine, metadata, tokenizer
        self.directions = metadata.directions
        self.target_langs = list(dict.fromkeys(direction.target for direction in metadata.directions))
        self._vocabulary = metadata.model.vocabulary
        self._restricted_translators: dict[tuple[Direction, ...], Translator] = {}

    @functools.cached_property
    def _splitter(self) -> Splitter:
        return Splitter(self.tokenizer, self.directions, self.metadata.model.max_positions)

    def for_languages(self, source_lang: str | None = None, target_lang: str | None = None) -> "Translator":
        """A Translator that shares this engine, restricted to `target_lang` and, if set, to `source_lang`.

        Raises:
            UserError: The model lacks that direction, or has several targets and `target_lang` is None.
        """
        directions = self.directions
        if target_lang is not None:
            target = choose_target(target_lang, directions)
            directions = tuple(direction for direction in directions if direction.target == target)
        if source_lang is not None:
            source = choose_source(source_lang, directions)
            exact_matches = tuple(direction for direction in directions if direction.source == source)
            directions = exact_matches or tuple({Direction(source, target): None for _, target in directions})
        if len(targets := dict.fromkeys(direction.target for direction in directions)) > 1:
            raise UserError(
                f"the model translates into {', '.join(targets)}; "
                "choose with --target-lang, or target_lang in Python"
            )
        if directions == self.directions:
            return self
        if (translator := self._restricted_translators.get(directions)) is None:
            metadata, tokenizer = restrict_to_target(self.metadata, self.tokenizer, directions[0].target)
            translator = Translator(
                self.engine, metadata.model_copy(update={"directions": directions}), tokenizer, self.origin
            )
            if len(self._restricted_translators) < _MAX_CACHED_TRANSLATORS:
                self._restricted_translators[directions] = translator
        return translator

    def for_target(self, language: str | None) -> "Translator":
        """`for_languages` with only a target language."""
        return self.for_languages(None, language)

    def load_glossary(self, glossary: Glossary | Mapping[str, str] | str | Path | None) -> Glossary:
        """Build a Glossary from a mapping of terms to translations, or from a file, for reuse across calls.

        A file contributes its terms for each of `directions` whose languages it has.

        Raises:
            UserError: The glossary is malformed, exceeds a size limit, or has none of `directions`.
        """
        if len(self.directions) == 1 or not isinstance(glossary, str | Path):
            return Glossary.from_value(glossary, self.directions[0])
        glossaries = []
        for direction in self.directions:
            with contextlib.suppress(MissingLanguageError):
                glossaries.append(Glossary.read(Path(glossary), direction))
        return functools.reduce(
            Glossary.merge_over, glossaries or [Glossary.from_value(glossary, self.directions[0])]
        )

    def translate(
        self,
        texts: Sequence[str],
        on_progress: Callable[[float], object] | None = None,
        target_lang: str | None = None,
        format: Format = "text",
        glossary: Glossary | Mapping[str, str] | str | Path | None = None,
        align: bool = False,
        runner: Runner | None = None,
        source_lang: str | None = None,
        budget: Budget | None = None,
        **options: Any,
    ) -> list[Translation]:
        """Translate `texts`, and return one Translation for each, in order.

        Args:
            texts: Sentences, paragraphs or documents.
            on_progress: Called as sentences finish, with their share of `len(texts)`. Unused with `runner`.
            target_lang: The target language; required if the model has several.
            format: "text" splits sentences and masks placeholders. "html" also preserves markup.
                "raw" passes each text to the model unchanged.
            glossary: Required translations of terms, in any form that `load_glossary` accepts.
            align: Whether to compute `Translation.alignment`.
            runner: Replaces the engine's `run`. The server passes one that sets a priority and can cancel.
            source_lang: The source language, which selects sentence splitting rules and glossary columns.
            budget: Limits on the call's memory. The server passes one for each request.
            **options: Fields of SearchOptions, such as `beam`, `n_best` and `temperature`.

        Raises:
            InvalidTextError: A text has a lone surrogate, has HTML that is malformed or over a limit, or is
                "raw" and exceeds the model's `max_positions`. It is a UserError.
            UserError: Another argument is invalid, `budget` is exceeded, or no score is finite.
        """
        search_options = SearchOptions.parse(options)
        translator = self.for_languages(source_lang, target_lang)
        max_raw_tokens = budget.limits.raw_aligned_tokens if budget and align else math.inf
        documents = translator._parse_documents(
            texts, format, translator.load_glossary(glossary), budget, max_raw_tokens
        )

        def run_with_progress(job: Job, items: Sequence[JobItem]) -> list[Any]:
            if on_progress and isinstance(job, SearchJob) and not job.has_terms:
                run_count = search_options.n_best if search_options.temperature else 1
                share = len(texts) / len(items) / run_count
                return self.engine.run(job, items, lambda item_count: on_progress(item_count * share))
            return self.engine.run(job, items)

        sentence_translator = translator._build_sentence_translator(runner or run_with_progress)
        sentences = [sentence for document in documents for sentence in document.sentences]
        has_tags = [flag for document in documents for flag in document.get_inline_tag_flags()]
        if budget:
            budget.charge_tokens(sentences, has_tags, translator.tokenizer, align)
        n_best_lists = sentence_translator.translate(sentences, search_options)
        if format != "raw":
            # Replace an empty output with its source, so that no sentence is dropped silently.
            for sentence, n_best in zip(sentences, n_best_lists, strict=True):
                n_best[:] = [
                    output._replace(text=sentence.masked.text) if output.is_empty else output
                    for output in n_best
                ]
        if align or format == "html":
            # Tag projection needs an alignment for every rank; `align` needs one only for rank 0.
            indices_and_ranks = [
                (index, rank)
                for index, n_best in enumerate(n_best_lists)
                for rank in range(len(n_best))
                if has_tags[index] or (align and rank == 0)
            ]
            aligned_outputs = sentence_translator.add_alignments(
                [(sentences[index], n_best_lists[index][rank]) for index, rank in indices_and_ranks]
            )
            for (index, rank), output in zip(indices_and_ranks, aligned_outputs, strict=True):
                n_best_lists[index][rank] = output
        remaining = iter(n_best_lists)
        return [
            document.build_translation(list(itertools.islice(remaining, len(document.sentences))), align)
            for document in documents
        ]

    def _build_sentence_translator(self, runner: Runner) -> SentenceTranslator:
        max_positions, language = self.metadata.model.max_positions, self.target_langs[0]
        return SentenceTranslator(
            self.engine, self.tokenizer, self._vocabulary, max_positions, language, runner
        )

    def _parse_documents(
        self,
        texts: Sequence[str],
        format: Format,
        glossary: Glossary,
        budget: Budget | None,
        max_raw_tokens: float,
    ) -> list[Document]:
        if format not in typing.get_args(Format):
            raise UserError(f"format must be text, html or raw, not {format!r:.20}")
        split_passage: Callable[[str], Iterable[Sentence]]
        if format == "raw":
            if glossary:
                raise UserError("a glossary needs the format text or html, not raw")
            self._encode_texts(texts, self.tokenizer.encode_source, max_raw_tokens)
            split_passage = lambda text: [Sentence(0, len(text), apply_edits(text, []))]  # noqa: E731
        else:
            _validate_texts(texts)
            split_passage = functools.partial(
                self._splitter.split, glossary=glossary, ignore_line_breaks=format == "html"
            )
        collect_sentences = budget.charge_sentences if budget else list
        if budget:
            budget.charge_characters(sum(map(len, texts)))
        documents = []
        for index, text in enumerate(texts):
            if format == "text":
                text = remove_hyphenation_markup(remove_invisible(text))
            try:
                parts = [] if not text.strip() else read_html(text) if format == "html" else [Passage(text)]
            except UserError as error:
                raise InvalidTextError(index, str(error)) from None
            documents.append(
                Document(parts, lambda passage: collect_sentences(split_passage(passage)), format == "html")
            )
        return documents

    def score(
        self,
        sources: Sequence[str],
        targets: Sequence[str],
        length_penalty: float = 1.0,
        target_lang: str | None = None,
    ) -> list[float]:
        """Score each pair by teacher forcing. The texts are neither split into sentences nor masked.

        Args:
            sources: Source sentences.
            targets: One translation for each source.
            length_penalty: The length normalisation exponent; 0 gives the log-probability.
            target_lang: The target language; required if the model has several.

        Returns:
            For each pair, log-probability / target length ** length_penalty, as in beam search.

        Raises:
            InvalidTextError: A text has a lone surrogate, or exceeds the model's `max_positions`.
            UserError: The lists differ in length, or `target_lang` is invalid.
        """
        source_ids = self._encode_texts(sources, self.for_target(target_lang).tokenizer.encode_source)
        target_ids = self._encode_texts(targets, self.tokenizer.encode_target)
        if len(sources) != len(targets):
            raise UserError(f"there are {len(sources)} sources but {len(targets)} targets")
        items = [JobItem(source, [target]) for source, target in zip(source_ids, target_ids, strict=True)]
        log_probs = self.engine.run(ScoreJob(self.engine, self._vocabulary.pad_id), items)
        return [
            log_prob / len(ids) ** length_penalty for log_prob, ids in zip(log_probs, target_ids, strict=True)
        ]

    def attention(
        self, source: str, target: str | None = None, target_lang: str | None = None, **options: Any
    ) -> AttentionMaps:
        """Compute the attention weights of one sentence pair, each [layers, heads, queries, keys].

        Args:
            source: The source sentence, which is neither split nor masked.
            target: Its translation. The default is the model's best hypothesis.
            target_lang: The target language; required if the model has several.
            **options: Fields of SearchOptions, used if `target` is None.

        Raises:
            InvalidTextError: A text has a lone surrogate, or exceeds 512 tokens or `max_positions`.
            UserError: `source` is empty, or `target_lang` or an option is invalid.
        """
        translator = self.for_target(target_lang)
        tokenizer, end_id = translator.tokenizer, self._vocabulary.end_id
        (source_ids,) = self._encode_texts([source], tokenizer.encode_source, MAX_TOKENS)
        source_tokens, prefix_length = tokenizer.get_source_pieces(source)
        source_words = group_words(source_tokens[:-1], prefix_length)
        if not source_words:
            raise UserError("the sentence is empty, so there is nothing to attend to")
        if target is None:
            best_ids = self.engine.search(np.array([source_ids]), SearchOptions.parse(options))[0][0, 0]
            target_ids = best_ids[best_ids != self._vocabulary.pad_id].tolist()
        else:
            (target_ids,) = self._encode_texts([target], tokenizer.encode_target, MAX_TOKENS)
        target_tokens = tokenizer.get_target_pieces(target_ids)
        target_words = group_words(target_tokens[:-1] if end_id in target_ids else target_tokens, 0)
        trace = self.engine.trace(np.array([source_ids]), np.array([target_ids]))
        # If the caller passed `target`, out-of-vocabulary letters are restored from it.
        hypothesis = target or source, source_ids, target_ids
        return AttentionMaps(
            translation=translator._build_sentence_translator(self.engine.run)
            .decode_hypotheses([hypothesis])[0]
            .text,
            source_tokens=source_tokens,
            target_tokens=target_tokens,
            encoder=trace.encoder_attention[:, 0],
            decoder=trace.decoder_attention[:, 0],
            cross=trace.cross_attention[:, 0],
            source_words=[
                tokenizer.decode_pieces([source_tokens[index] for index in word]) for word in source_words
            ],
            target_words=[
                tokenizer.decode_pieces([target_tokens[index] for index in word]) for word in target_words
            ],
            source_word_tokens=source_words,
            target_word_tokens=target_words,
        )

    def _encode_texts(
        self,
        texts: Sequence[str],
        encode: Callable[[Sequence[str]], list[list[int]]],
        max_tokens: float = math.inf,
    ) -> list[list[int]]:
        _validate_texts(texts)
        encoded, limit = encode(texts), min(max_tokens, self.metadata.model.max_positions)
        for index, ids in enumerate(encoded):
            if len(ids) > limit:
                raise InvalidTextError(
                    index, f"has {len(ids):,} tokens and the limit is {limit:,}; split it into shorter texts"
                )
        return encoded


def _validate_texts(texts: Sequence[str]) -> None:
    if isinstance(texts, str) or not all(isinstance(text, str) for text in texts):
        raise UserError('expected a list of strings, such as ["The dog sees the cat."]')
    for index, text in enumerate(texts):
        if _SURROGATE.search(text):
            raise InvalidTextError(index, "is not valid Unicode: it contains a lone surrogate")
