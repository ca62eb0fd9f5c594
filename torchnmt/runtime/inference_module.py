"""The module that TorchEngine calls and `torchnmt export` saves: the public interface of an export.

TorchEngine also runs exports of earlier releases, so `forward` with its keywords, `score`, `trace` and
the buffer `never_generated` must keep their names.
"""

import torch
from torch import Tensor

from nmtcore.inference.search_options import SearchOptions, resolve_beam_width, resolve_pruning_margin
from nmtcore.model.config import ModelConfig
from torchnmt.model.transformer import Transformer, TransformerOutput, build_tokens
from torchnmt.search.beam_search import BeamSearch, ResolvedSearchOptions

_DEFAULTS = SearchOptions()


def resolve_options(options: SearchOptions) -> ResolvedSearchOptions:
    return ResolvedSearchOptions(*(getattr(options, name) for name in ResolvedSearchOptions._fields))


class InferenceModule(BeamSearch):
    """Adds keyword options, input validation and teacher-forced scoring to BeamSearch."""

    def __init__(self, model: Transformer, config: ModelConfig) -> None:
        super().__init__(model, config)
        self.source_size = config.vocabulary.source_size

    def forward(
        self,
        source_ids: Tensor,
        beam: int | None = _DEFAULTS.beam,
        n_best: int = _DEFAULTS.n_best,
        length_penalty: float = _DEFAULTS.length_penalty,
        stop: str = _DEFAULTS.stop,
        max_length_ratio: float = _DEFAULTS.max_length_ratio,
        max_length_extra: int = _DEFAULTS.max_length_extra,
        temperature: float = _DEFAULTS.temperature,
        top_k: int = _DEFAULTS.top_k,
        top_p: float = _DEFAULTS.top_p,
        seed: int = _DEFAULTS.seed,
        prune: float | None = _DEFAULTS.prune,
        shortlist: bool = _DEFAULTS.shortlist,
        terms: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Translate a batch of token ids. The keywords other than `terms` are the fields of SearchOptions.

        Args:
            source_ids: int64 [batch, length]. Each sentence ends in EOS and is padded on the right.
            terms: padded int64 target ids [batch, terms, length] that each translation must contain.

        Returns:
            Padded target ids [batch, n_best, length] and scores [batch, n_best], best first.

        Raises:
            ValueError: an invalid shape, dtype, id or option. TorchScript raises it as `torch.jit.Error`.
        """
        options = ResolvedSearchOptions(
            resolve_beam_width(beam, n_best, temperature),
            resolve_pruning_margin(beam, prune, n_best, stop),
            n_best,
            length_penalty,
            stop,
            max_length_ratio,
            max_length_extra,
            shortlist,
            temperature,
            top_k,
            top_p,
            seed,
        )
        # A caller of `torch.jit.load` has no Translator that validates the inputs.
        self.validate_source_ids(source_ids)
        self.validate_options(options)
        device = self.never_generated.device
        if terms is not None:
            terms = terms.to(device)
            self.validate_terms(terms, source_ids.size(0), options)
        return self.search(source_ids.to(device), options, terms)

    def validate_source_ids(self, source_ids: Tensor) -> None:
        if source_ids.dim() != 2 or source_ids.numel() == 0 or source_ids.dtype != torch.int64:
            raise ValueError("source_ids must be int64 [batch, length], and not empty")
        if int(source_ids.min()) < 0 or int(source_ids.max()) >= self.source_size:
            raise ValueError(f"source_ids must be from 0 to {self.source_size - 1}")
        if bool(((source_ids[:, :-1] == self.pad_id) & (source_ids[:, 1:] != self.pad_id)).any()):
            raise ValueError(f"source_ids must be padded on the right, with {self.pad_id}")
        if source_ids.size(1) > self.max_positions:
            raise ValueError(f"the model takes at most {self.max_positions} tokens, got {source_ids.size(1)}")

    def validate_options(self, options: ResolvedSearchOptions) -> None:
        if options.n_best < 1 or options.n_best > options.beam_size:
            raise ValueError("n_best must be from 1 to beam, and 1 when sampling")
        if options.stop not in ["heuristic", "exact"]:
            raise ValueError("stop must be 'heuristic' or 'exact'")
        if options.max_length_ratio < 0 or options.max_length_extra < 1 or options.top_p <= 0:
            raise ValueError("max_length_extra and top_p must be above 0, and max_length_ratio at least 0")

    def validate_terms(self, terms: Tensor, batch_size: int, options: ResolvedSearchOptions) -> None:
        has_valid_shape = terms.dim() == 3 and terms.size(0) == batch_size and terms.numel() > 0
        if not has_valid_shape or terms.dtype != torch.int64:
            raise ValueError("terms must be int64 [batch, terms, length], and not empty")
        ids = terms[terms != self.pad_id]
        is_invalid = (ids < 0) | (ids >= self.target_size) | torch.isin(ids, self.never_generated)
        if bool((is_invalid | (ids == self.end_id)).any()):
            raise ValueError("terms must contain only ids that the model can generate, and no EOS id")
        if options.temperature > 0:
            raise ValueError("terms cannot be combined with sampling; set temperature to 0")

    def score(self, source_ids: Tensor, target_ids: Tensor, chunk_size: int = 128) -> Tensor:
        """The log-probability of each target token, [batch, target]; 0 for padding."""
        source, target = build_tokens(source_ids, self.pad_id), build_tokens(target_ids, self.pad_id)
        states = self.model.decode(source, self.model.encode(source)[0], target)[0].flatten(0, 1)
        ids = target_ids.reshape(-1, 1)
        log_probs: list[Tensor] = []
        for start in range(0, ids.size(0), chunk_size):  # The logits would be by far the largest tensor.
            logits = self.model.logits(states[start : start + chunk_size])
            log_probs.append(logits.log_softmax(-1).gather(1, ids[start : start + chunk_size]))
        return torch.where(target_ids == self.pad_id, 0.0, torch.cat(log_probs).view_as(target_ids))

    def trace(self, source_ids: Tensor, target_ids: Tensor) -> TransformerOutput:
        """A teacher-forced pass that also returns the attention maps."""
        source, target = build_tokens(source_ids, self.pad_id), build_tokens(target_ids, self.pad_id)
        return self.model(source, target, need_weights=True)
