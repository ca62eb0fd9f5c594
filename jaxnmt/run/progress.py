"""The training state that a checkpoint stores as JSON: counters, loader position and validation results."""

import dataclasses
from typing import Any, NamedTuple

import pydantic

from jaxnmt.data.loader import LoaderPosition
from nmtcore.errors import check_format_version

FORMAT_VERSION = 1
_SKIPPED_STEP_PENALTY = 10
_DIVERGENCE_THRESHOLD = 100


class Validation(NamedTuple):
    step: int
    loss: float  # per token, without label smoothing
    bleu: float  # with greedy decoding, averaged over the directions

    def __str__(self) -> str:
        return f"validation loss {self.loss:.3f}, greedy BLEU {self.bleu:.1f}"

    def get_sort_key(self, select_by: str) -> tuple[float, float]:
        """A sort key; higher is better. The loss breaks ties in BLEU, which is 0 early in training."""
        return (self.bleu if select_by == "bleu" else 0.0, -self.loss)


@dataclasses.dataclass
class Progress:
    """The field names are JSON keys in stored checkpoints."""

    step: int = 0
    cursor: LoaderPosition = LoaderPosition()  # after the last batch that was trained on
    target_tokens: int = 0
    unlogged_loss: float = 0.0  # summed since the last row of metrics.jsonl
    unlogged_tokens: int = 0
    skipped_steps: int = 0
    last_skipped: int = 0  # the number of the most recent skipped step
    strikes: int = 0  # divergence counter: +_SKIPPED_STEP_PENALTY per skipped step, -1 per applied step
    # Only scheduled validations update these two, so interrupting and resuming does not change them.
    best: Validation | None = None
    stale_validations: int = 0  # validations since `best`, for early stopping
    latest: Validation | None = None
    # The pretrained model's results before the first step, in-domain and general.
    first: Validation | None = None
    first_general: Validation | None = None

    def record_step(self, summed_loss: float, token_count: int, is_applied: bool) -> None:
        self.step += 1
        if is_applied:
            self.target_tokens += token_count
            self.unlogged_tokens += token_count
            self.unlogged_loss += summed_loss
            self.strikes = max(0, self.strikes - 1)
        else:
            self.skipped_steps += 1
            self.last_skipped = self.step
            self.strikes += _SKIPPED_STEP_PENALTY

    @property
    def is_diverging(self) -> bool:
        """True after 10 consecutive skipped steps, or a sustained skip rate above 1 in 11."""
        return self.strikes >= _DIVERGENCE_THRESHOLD

    def record_validation(self, validation: Validation, select_by: str) -> None:
        if self.best is None or validation.get_sort_key(select_by) > self.best.get_sort_key(select_by):
            self.best = validation
            self.stale_validations = 0
        else:
            self.stale_validations += 1

    def get_best_validation(self, select_by: str) -> Validation | None:
        candidates = filter(None, (self.best, self.latest))
        return max(candidates, key=lambda validation: validation.get_sort_key(select_by), default=None)

    def to_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}

    @classmethod
    def from_json(cls, values: dict[str, Any], origin: object) -> "Progress":
        """Malformed `values` raise a built-in exception, which marks the checkpoint as damaged."""
        check_format_version(values["format_version"], FORMAT_VERSION, origin)
        fields = {field.name: values[field.name] for field in dataclasses.fields(cls)}
        return pydantic.TypeAdapter(cls).validate_python(fields)
