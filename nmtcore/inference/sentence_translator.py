"""Translation of preprocessed Sentences, with constrained decoding for their markers and terms."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nmtcore.errors import UserError
from nmtcore.inference.engine import Engine
from nmtcore.inference.jobs import AlignmentJob, Ids, JobItem, Runner, ScoreJob, SearchJob, run_search
from nmtcore.inference.search_options import SearchOptions
from nmtcore.inference.unknown_tokens import DecodedText, RestoredText, restore_unknown_tokens
from nmtcore.model.config import Vocabulary
from nmtcore.model.tokenizer import UNKNOWN, WORD_START, Tokenizer
from nmtcore.text.alignment import compute_word_weights
from nmtcore.text.passage import SentenceOutput
from nmtcore.text.sentence import Sentence, replace_markers, trim_extended_markers
from nmtcore.text.words import UNSPACED_CHARACTER, WORD, find_word_spans

# A constrained search needs a wider beam, which it shares among hypotheses with different numbers of met
# constraints. A length penalty of 1 would favour overlong outputs, which dilute the cost of a constraint.
CONSTRAINED_BEAM = 8
CONSTRAINED_LENGTH_PENALTY = 0.5
MAX_LOG_PROB_DROP = 4.0  # If a term lowers the log-probability by more, it may be in the wrong position.
MAX_COPIED_WORDS = 64  # A longer copied text is aligned as one word, as the matrix is quadratic in size.

NBestLists = dict[int, list[SentenceOutput]]  # by sentence index, best first


class _SearchInput(NamedTuple):
    source: str
    constraints: Sequence[str] = ()


def _is_term_translated_twice(
    sentence: Sentence, unconstrained: SentenceOutput, constrained: SentenceOutput
) -> bool:
    """Whether `constrained` still has the word that `unconstrained` aligns to a missing term's source."""
    words, constrained_words = WORD.findall(unconstrained.text), WORD.findall(constrained.text)
    if unconstrained.weights is None or not words:
        return False
    source_spans = np.array(find_word_spans(sentence.masked.text))
    unmet = sentence.find_unmet_constraints(unconstrained.text)
    for term in sentence.terms:
        is_in_term = (source_spans[:, 0] < term.end) & (term.start < source_spans[:, 1])
        attention = unconstrained.weights[:, is_in_term].sum(1)
        aligned_word = words[np.argmax(attention * [word.isalnum() for word in words])]
        if (
            term.text in unmet
            and aligned_word not in term.text
            and constrained_words.count(aligned_word) >= words.count(aligned_word)
        ):
            return True
    return False


@dataclasses.dataclass(frozen=True)
class SentenceTranslator:
    engine: Engine
    tokenizer: Tokenizer
    vocabulary: Vocabulary
    max_positions: int
    target_language: str
    runner: Runner

    def translate(self, sentences: Sequence[Sentence], options: SearchOptions) -> list[list[SentenceOutput]]:
        """Each sentence's outputs, best first."""
        inputs = {
            index: _SearchInput(sentence.get_model_input())
            for index, sentence in enumerate(sentences)
            if sentence.fixed_translation is None
        }
        job = SearchJob(self.engine, self.vocabulary.pad_id, options)
        outputs = self._run_search(job, inputs, options.length_penalty)
        if len(outputs) < len(inputs):
            raise UserError(
                "the model gives no finite score: its weights are damaged or its training diverged"
            )
        if constrained := {index: sentences[index] for index in outputs if sentences[index].constraints}:
            outputs |= self._enforce_constraints(
                constrained, {index: outputs[index] for index in constrained}, options
            )
        return [
            outputs.get(index) or [SentenceOutput(sentence.fixed_translation or "")]
            for index, sentence in enumerate(sentences)
        ]

    def _enforce_constraints(
        self, sentences: dict[int, Sentence], outputs: NBestLists, options: SearchOptions
    ) -> NBestLists:
        """Search again for the sentences whose unconstrained `outputs` miss a marker or a term."""
        constrained_options = SearchOptions(
            beam=max(CONSTRAINED_BEAM, options.beam_size, options.n_best),
            length_penalty=min(CONSTRAINED_LENGTH_PENALTY, options.length_penalty),
            **options.model_dump(include={"n_best", "max_length_ratio", "max_length_extra"}),
        )
        job = SearchJob(self.engine, self.vocabulary.pad_id, constrained_options, has_terms=True)
        unconstrained = {index: n_best[0] for index, n_best in outputs.items()}

        # A model meets most constraints without being forced, so force only the unmet ones.
        inputs = {
            index: _SearchInput(sentence.get_model_input(), unmet)
            for index, sentence in sentences.items()
            if (unmet := self._filter_encodable(sentence.find_unmet_constraints(unconstrained[index].text)))
        }
        outputs = outputs | self._run_search(job, inputs, options.length_penalty)

        # An improbable term may be inserted at an arbitrary position. Inlining it in the source fixes that.
        improbable_indices = [
            index
            for index in inputs
            if sentences[index].terms
            and unconstrained[index].log_prob - outputs[index][0].log_prob > MAX_LOG_PROB_DROP
        ]
        aligned_outputs = self.add_alignments(
            [(sentences[index], unconstrained[index]) for index in improbable_indices]
        )
        inlined_inputs = {
            index: inputs[index]._replace(
                source=sentences[index].get_model_input(inlined_terms=inputs[index].constraints)
            )
            for index, aligned in zip(improbable_indices, aligned_outputs, strict=True)
            if _is_term_translated_twice(sentences[index], aligned, outputs[index][0])
        }
        outputs |= self._run_search(job, inlined_inputs, options.length_penalty)

        # A new output may miss a constraint that the unconstrained one met. Then force all of them.
        fully_constrained_inputs = {
            index: search_input._replace(constraints=self._filter_encodable(sentences[index].constraints))
            for index, search_input in (inputs | inlined_inputs).items()
            if sentences[index].find_unmet_constraints(outputs[index][0].text)
        }
        outputs |= self._run_search(job, fully_constrained_inputs, options.length_penalty)
        outputs |= self._search_with_masked_terms(job, sentences, outputs, options.length_penalty)
        for index, (best, *alternatives) in outputs.items():
            sentence = sentences[index]
            valid = [output for output in alternatives if not sentence.find_unmet_constraints(output.text)]
            outputs[index] = [
                output._replace(text=sentence.repair_markers(output.text)) for output in [best, *valid]
            ]
        return outputs

    def _search_with_masked_terms(
        self, job: SearchJob, sentences: dict[int, Sentence], outputs: NBestLists, length_penalty: float
    ) -> NBestLists:
        """Mask with a marker each term that the model extends to another word, as "Rad" to "Radio"."""
        inputs, terms_by_marker = {}, {}
        for index, sentence in sentences.items():
            if missing := sentence.find_missing_terms(outputs[index][0].text):
                source, terms_by_marker[index] = sentence.mask_terms(missing)
                remaining = [constraint for constraint in sentence.constraints if constraint not in missing]
                inputs[index] = _SearchInput(
                    source, self._filter_encodable([*remaining, *terms_by_marker[index]])
                )
        return {
            index: [
                output._replace(text=replace_markers(output.text, terms_by_marker[index]))
                for output in n_best
            ]
            for index, n_best in self._run_search(job, inputs, length_penalty).items()
        }

    def _run_search(
        self, job: SearchJob, inputs: dict[int, _SearchInput], length_penalty: float
    ) -> NBestLists:
        """The outputs, rescored with `length_penalty`. An input with no finite hypothesis has no entry."""
        if not inputs:
            return {}
        sources = self.tokenizer.encode_source([search_input.source for search_input in inputs.values()])
        items = [
            JobItem(tuple(ids), tuple(map(self._encode_constraint, search_input.constraints)))
            for ids, search_input in zip(sources, inputs.values(), strict=True)
        ]
        unique_items = list(dict.fromkeys(items))
        results = dict(zip(unique_items, run_search(self.runner, job, unique_items), strict=True))
        hypotheses = [
            (index, item, ids, score)
            for index, item in zip(inputs, items, strict=True)
            for ids, score in results[item]
        ]
        texts = self.decode_hypotheses(
            [(inputs[index].source, item.source, ids) for index, item, ids, _ in hypotheses]
        )
        outputs: NBestLists = {}
        for (index, item, ids, score), (text, is_uncertain) in zip(hypotheses, texts, strict=True):
            # A constraint matches tokens, so a longer marker satisfies it too.
            if constraints := inputs[index].constraints:
                text = trim_extended_markers(text, " ".join([inputs[index].source, *constraints]))
            log_prob = score * len(ids) ** job.options.length_penalty  # The job's penalty may differ.
            outputs.setdefault(index, []).append(
                SentenceOutput(
                    text,
                    log_prob / len(ids) ** length_penalty,
                    log_prob,
                    truncated=self.vocabulary.end_id not in ids,
                    has_unknown_token=is_uncertain or self.tokenizer.source_unknown_id in item.source,
                    is_empty=not text,
                )
            )
        return outputs

    def decode_hypotheses(self, hypotheses: Sequence[tuple[str, Ids, Ids]]) -> list[RestoredText]:
        """The text of each (source text, source ids, target ids), with unknown tokens restored."""
        end_id = self.vocabulary.end_id
        decoded = [
            DecodedText(
                text, source_ids, self.tokenizer.decode([token for token in ids if token != end_id], UNKNOWN)
            )
            for text, source_ids, ids in hypotheses
        ]

        def score_pairs(pairs: list[tuple[Ids, Ids]]) -> list[float]:
            items = [JobItem(source, [target[: self.max_positions]]) for source, target in pairs]
            return self.runner(ScoreJob(self.engine, self.vocabulary.pad_id), items)

        incomplete = [translation for translation in decoded if UNKNOWN in translation.text]
        restored = iter(restore_unknown_tokens(incomplete, self.tokenizer, self.target_language, score_pairs))
        return [next(restored) if UNKNOWN in text else RestoredText(text, False) for _, _, text in decoded]

    def _filter_encodable(self, constraints: list[str]) -> list[str]:
        """Drop constraints that do not round-trip. `Sentence.repair_markers` appends such a marker."""
        return list(filter(self.tokenizer.can_round_trip, constraints))

    def _encode_constraint(self, term: str) -> tuple[int, ...]:
        ids = self.tokenizer.encode_target([term])[0][:-1]
        has_spurious_space = UNSPACED_CHARACTER.match(term) and self.tokenizer.get_target_pieces(ids[:1]) == [
            WORD_START
        ]
        return tuple(ids[1:] if has_spurious_space else ids)

    def add_alignments(self, pairs: Sequence[tuple[Sentence, SentenceOutput]]) -> list[SentenceOutput]:
        """The outputs of `pairs`, with `weights` set to their word alignment."""
        tokenizer = self.tokenizer
        model_pairs = [(sentence, output) for sentence, output in pairs if sentence.fixed_translation is None]
        sources = tokenizer.encode_source([sentence.get_model_input() for sentence, _ in model_pairs])
        targets = tokenizer.encode_target([output.text for _, output in model_pairs])
        items = [
            JobItem(source, [ids[: self.max_positions]]) for source, ids in zip(sources, targets, strict=True)
        ]
        attention_by_item = iter(
            zip(items, self.runner(AlignmentJob(self.engine, self.vocabulary.pad_id), items), strict=True)
        )

        def compute_weights(sentence: Sentence, output: SentenceOutput) -> np.ndarray:
            source = sentence.masked.text
            if sentence.fixed_translation is not None:
                word_count = len(find_word_spans(source))
                return np.eye(word_count if output.text == source and word_count <= MAX_COPIED_WORDS else 1)
            item, attention = next(attention_by_item)
            pieces, prefix_length = tokenizer.get_source_pieces(sentence.get_model_input())
            source_tokens, target_tokens = (
                [tokenizer.decode_pieces([piece]) for piece in side]
                for side in (pieces[prefix_length:-1], tokenizer.get_target_pieces(item.targets[0][:-1]))
            )
            return compute_word_weights(
                attention[:-1, prefix_length:-1], source, source_tokens, output.text, target_tokens
            )

        return [output._replace(weights=compute_weights(sentence, output)) for sentence, output in pairs]
