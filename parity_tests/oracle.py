"""Compares an imported model with the same checkpoint run by transformers, the test oracle."""

import numpy as np
import torch
import transformers

from nmtcore.inference.engine import pad_sequences
from nmtcore.inference.probe import compute_relative_error
from nmtcore.inference.search_options import SearchOptions


class Oracle:
    def __init__(self, name_or_path, prefix=""):
        self.model = transformers.AutoModelForSeq2SeqLM.from_pretrained(
            name_or_path, dtype=torch.float32
        ).eval()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name_or_path)
        self.prefix = prefix
        config = self.model.config
        self.pad_id, self.end_id = config.pad_token_id, config.eos_token_id
        # Discard the checkpoint's generation settings, so that only the options of `search` apply.
        self.model.generation_config = transformers.GenerationConfig(
            decoder_start_token_id=config.decoder_start_token_id,
            eos_token_id=self.end_id,
            pad_token_id=self.pad_id,
            suppress_tokens=[self.pad_id],
        )

    def build_inputs(self, sources):
        return self.tokenizer([self.prefix + source for source in sources], padding=True, return_tensors="pt")

    def encode_sources(self, sources):
        return self.tokenizer([self.prefix + source for source in sources]).input_ids

    @torch.inference_mode()
    def compute_logits(self, sources, target_ids):
        return self.model(**self.build_inputs(sources), labels=torch.tensor(target_ids)).logits.numpy()

    def search(self, sources, options):
        """Each source's n-best list of ids. The length limit of `options` must be a constant."""
        assert options.max_length_ratio == 0
        settings = {"max_new_tokens": options.max_length_extra}
        if options.beam_size > 1:
            settings |= {
                "num_beams": options.beam_size,
                "num_return_sequences": options.n_best,
                "length_penalty": options.length_penalty,
                "early_stopping": "never" if options.stop == "exact" else False,
            }
        ids = self.model.generate(**self.build_inputs(sources), **settings)[:, 1:].numpy()
        return self.truncate_after_eos(ids.reshape(len(sources), options.n_best, -1))

    def truncate_after_eos(self, ids):
        if ids.ndim > 1:
            return [self.truncate_after_eos(row) for row in ids]
        tokens = ids.tolist()
        return tokens[: tokens.index(self.end_id) + 1] if self.end_id in tokens else tokens


def create_search_options(max_length, **options):
    """SearchOptions with a length limit that is independent of the source, as in transformers."""
    return SearchOptions(max_length_ratio=0, max_length_extra=max_length, **options)


def compare_with_oracle(oracle, translators, sources, targets, searches):
    """For each translator, yield the logits' relative error and each search's mismatched sources."""
    target_ids = pad_sequences(oracle.tokenizer(text_target=targets).input_ids, oracle.pad_id)
    is_token = target_ids != oracle.pad_id
    expected_logits = oracle.compute_logits(sources, target_ids)[is_token]
    expected_ids = [oracle.search(sources, options) for options in searches]
    for translator in translators:
        source_ids = pad_sequences(translator.tokenizer.encode_source(sources), oracle.pad_id)
        np.testing.assert_array_equal(
            pad_sequences(translator.tokenizer.encode_target(targets), oracle.pad_id), target_ids
        )
        error = compute_relative_error(
            translator.engine.trace(source_ids, target_ids).logits[is_token], expected_logits
        )
        mismatches = []
        for options, expected in zip(searches, expected_ids, strict=True):
            actual = oracle.truncate_after_eos(translator.engine.search(source_ids, options)[0])
            assert len(actual) == len(expected) == len(sources)
            mismatches.append(
                [source for index, source in enumerate(sources) if actual[index] != expected[index]]
            )
        yield error, mismatches


def assert_matches_oracle(oracle, translators, sources, targets, searches):
    for error, mismatches in compare_with_oracle(oracle, translators, sources, targets, searches):
        assert error < 1e-4
        assert mismatches == [[]] * len(searches)
    best_ids = [n_best[0] for n_best in oracle.search(sources, searches[0])]
    expected = oracle.tokenizer.batch_decode(best_ids, skip_special_tokens=True)
    for translator in translators:
        texts = [
            result.text for result in translator.translate(sources, format="raw", **searches[0].model_dump())
        ]
        # transformers drops <unk>, whereas the Translator restores the out-of-vocabulary letter.
        letters = {letter for text in texts for letter in text if letter.isalpha()}
        restored_letters = letters - set("".join(expected))
        assert not any(map(translator.tokenizer.can_round_trip, restored_letters))
        actual = [text.translate(dict.fromkeys(map(ord, restored_letters))).split() for text in texts]
        assert actual == [text.split() for text in expected]
