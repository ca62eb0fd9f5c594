"""Translation quality metrics: BLEU and chrF, computed by sacreBLEU."""

from collections.abc import Sequence
from typing import Any

from sacrebleu.metrics import BLEU, CHRF
from sacrebleu.metrics.base import Metric

from nmtcore.languages import get_script

# Keyed by ISO 15924 script. The default tokenizer cannot segment scripts that do not separate words.
_BLEU_TOKENIZERS = dict.fromkeys(["Hans", "Hant", "Hani"], "zh") | dict.fromkeys(
    ["Jpan", "Hira", "Kana", "Thai", "Khmr", "Mymr", "Laoo", "Tibt"], "char"
)


class _FloatScoreMetric(Metric):
    """Casts scores to float: sacreBLEU's bootstrap raises TypeError on a mix of float 0.0 and float32."""

    def _compute_score_from_stats(self, stats: list[Any]) -> Any:
        result = super()._compute_score_from_stats(stats)  # type: ignore[safe-super]
        result.score = float(result.score)
        return result


class _Bleu(_FloatScoreMetric, BLEU):
    pass


class _Chrf(_FloatScoreMetric, CHRF):
    pass


def _create_bleu_metric(target_lang: str) -> BLEU:
    return _Bleu(tokenize=_BLEU_TOKENIZERS.get(get_script(target_lang), "13a"), force=True)


def compute_bleu_statistics(
    hypotheses: Sequence[str], references: Sequence[str], target_lang: str
) -> list[int]:
    """Return BLEU's 10 sufficient statistics, which can be summed over the shards of a corpus.

    They are 4 n-gram match counts, 4 n-gram totals, the hypothesis length and the reference length.
    """
    if not hypotheses:
        return [0] * 10
    result = _create_bleu_metric(target_lang).corpus_score(hypotheses, [references])
    return [*result.counts, *result.totals, result.sys_len, result.ref_len]


def compute_bleu(statistics: Sequence[int]) -> float:
    """Return the BLEU score (0 to 100) for the output of `compute_bleu_statistics`."""
    match_counts = list(statistics[:4])
    total_counts = list(statistics[4:8])
    hypothesis_length, reference_length = statistics[8:10]
    return BLEU.compute_bleu(match_counts, total_counts, hypothesis_length, reference_length, "exp").score


def evaluate(hypotheses: Sequence[str], references: Sequence[str], target_lang: str) -> dict[str, Any]:
    """Return BLEU and chrF, each with its signature and the half-width of its 95% bootstrap interval."""
    report: dict[str, Any] = {"sentences": len(hypotheses)}
    for name, metric in (("bleu", _create_bleu_metric(target_lang)), ("chrf", _Chrf())):
        result = metric.corpus_score(hypotheses, [references], n_bootstrap=1000)
        report[name] = float(result.score)
        report[f"{name}_interval"] = float(result._ci)
        report[f"{name}_signature"] = str(metric.get_signature())
    return report
