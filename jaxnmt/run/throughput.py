"""The running loss, throughput and estimated remaining time that training displays."""

import collections
import datetime
import statistics


class ThroughputMeter:
    def __init__(self) -> None:
        self._recent_steps: collections.deque[tuple[float, int, float]] = collections.deque(maxlen=30)
        self._interval_tokens = 0
        self._interval_seconds = 0.0

    def record_step(self, summed_loss: float, token_count: int, seconds: float) -> None:
        self._recent_steps.append((summed_loss, token_count, seconds))
        self._interval_tokens += token_count
        self._interval_seconds += seconds

    def pop_throughput(self) -> float:
        """Tokens per second since the last call. Includes compilation, not validation or checkpointing."""
        tokens_per_second = self._interval_tokens / self._interval_seconds
        self._interval_tokens = 0
        self._interval_seconds = 0.0
        return tokens_per_second

    def format_status(self, remaining_steps: int, is_lower_bound: bool) -> str:
        """Set `is_lower_bound` if later steps will be slower, as they are once R-Drop starts."""
        if not self._recent_steps:
            return "no finite loss yet"
        losses, token_counts, durations = zip(*self._recent_steps, strict=True)
        seconds_per_step = statistics.median(durations)  # The median ignores steps that compiled.
        remaining_time = datetime.timedelta(seconds=round(seconds_per_step * remaining_steps))
        loss = sum(losses) / sum(token_counts)
        tokens_per_second = statistics.mean(token_counts) / seconds_per_step
        qualifier = "more than " if is_lower_bound else ""
        return f"loss {loss:.3f}, {tokens_per_second:,.0f} tokens/s, {qualifier}{remaining_time} left"
