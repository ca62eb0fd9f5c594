"""Decoding options for beam search and sampling."""

from typing import Literal, Self

from pydantic import Field, model_validator

from nmtcore.settings import Settings

DEFAULT_BEAM, DEFAULT_PRUNE = 4, 1.2


# TorchScript compiles these two functions, so that an export's `forward` has the same defaults.
def resolve_beam_width(beam: int | None, n_best: int, temperature: float, default: int = DEFAULT_BEAM) -> int:
    if temperature > 0:
        return 1
    return max(default, n_best) if beam is None else beam


def resolve_pruning_margin(
    beam: int | None, prune: float | None, n_best: int, stop: str, default: float = DEFAULT_PRUNE
) -> float:
    if prune is not None:
        return prune
    return default if beam is None and n_best == 1 and stop == "heuristic" else 0.0


class SearchOptions(Settings):
    beam: int | None = Field(
        default=None,
        ge=1,
        le=256,
        description=f"Beam size; 1 is greedy decoding. If unset: {DEFAULT_BEAM}, or `n_best` if larger.",
    )
    prune: float | None = Field(
        default=None,
        ge=0,
        description="Beam pruning margin: drop hypotheses whose log-probability is more than this below the "
        f"best one's; 0 disables pruning. If unset: {DEFAULT_PRUNE}, or 0 if `beam` is set, `n_best` is "
        "above 1 or `stop` is `exact`.",
    )
    n_best: int = Field(
        default=1, ge=1, le=256, description="Number of translations to return for each text, best first."
    )
    length_penalty: float = Field(
        default=1.0,
        ge=-5,
        le=5,
        description="Length normalisation exponent: a hypothesis's score is its log-probability divided by "
        "its length in tokens to this power.",
    )
    stop: Literal["heuristic", "exact"] = Field(
        default="heuristic",
        description="Stopping criterion of beam search. `heuristic` scores unfinished hypotheses at their "
        "current length; `exact` continues while a longer one could still score higher.",
    )
    max_length_ratio: float = Field(
        default=3.0,
        ge=0,
        le=100,
        description="Target tokens allowed per source token. The maximum output length is "
        "`max_length_ratio` times the source length, plus `max_length_extra`.",
    )
    max_length_extra: int = Field(
        default=10,
        ge=1,
        le=100_000,
        description="Target tokens allowed in addition to `max_length_ratio` times the source length.",
    )
    shortlist: bool = Field(
        default=True,
        description="Restrict the output vocabulary to the model's lexical shortlist, if it has one.",
    )
    temperature: float = Field(
        default=0.0,
        ge=0,
        le=100,
        description="Sampling temperature. Above 0, sampling replaces beam search.",
    )
    top_k: int = Field(
        default=0,
        ge=0,
        lt=2**31,
        description="Top-k sampling: sample from this many most probable tokens; 0 disables it. "
        "Requires `temperature` above 0.",
    )
    top_p: float = Field(
        default=1.0,
        gt=0,
        le=1,
        description="Nucleus sampling: sample from the most probable tokens whose probabilities sum to this; "
        "1 disables it. Requires `temperature` above 0.",
    )
    seed: int = Field(default=0, ge=0, lt=2**32, description="Random seed for sampling.")

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if self.temperature:
            if (self.beam or 1) > 1:
                raise ValueError("sampling (temperature above 0) has no beam; use n_best for several samples")
        elif self.top_k or self.top_p < 1:
            raise ValueError("top_k and top_p are for sampling; give a temperature above 0")
        elif self.n_best > self.beam_size:
            raise ValueError(f"n_best {self.n_best} is more than beam {self.beam_size}")
        return self

    @property
    def beam_size(self) -> int:
        """The effective beam size, with the default for `beam` resolved."""
        return resolve_beam_width(self.beam, self.n_best, self.temperature)

    @property
    def pruning_margin(self) -> float:
        """The effective pruning margin, with the default for `prune` resolved; 0 means no pruning."""
        return resolve_pruning_margin(self.beam, self.prune, self.n_best, self.stop)
