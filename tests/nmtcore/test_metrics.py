"""BLEU and chrF."""

import pytest
import sacrebleu

from nmtcore import metrics

REFERENCES = ["Der Hund sieht die Katze .", "Ein Mann folgt dem Vogel .", "Die Frau hilft dem Kind ."]


def test_partly_correct_corpus_scores_match_sacrebleu():
    hypotheses = [REFERENCES[0], "ganz und gar etwas anderes", "auch das ist nicht richtig"]
    report = metrics.evaluate(hypotheses, REFERENCES, "de")
    assert 20 < report["bleu"] < 50
    shard_statistics = [
        metrics.compute_bleu_statistics(hypotheses[start:end], REFERENCES[start:end], "de")
        for start, end in ((0, 1), (1, 1), (1, 3))
    ]
    assert report["bleu"] == metrics.compute_bleu(
        [sum(column) for column in zip(*shard_statistics, strict=True)]
    )
    assert report["bleu"] == pytest.approx(sacrebleu.corpus_bleu(hypotheses, [REFERENCES]).score)
    assert report["chrf"] == pytest.approx(sacrebleu.corpus_chrf(hypotheses, [REFERENCES]).score)
    assert report["bleu_interval"] > 0
    assert "tok:13a" in report["bleu_signature"]


@pytest.mark.parametrize(
    ("language", "text"),
    [
        *((code, "狗看见了那只猫") for code in ("zh-CN", "zho", "cmn", "cmn_Hant", "yue")),
        ("jpn", "犬が猫を見ています"),
        ("tha", "สุนัขเห็นแมว"),
        ("km", "ឆ្កែឃើញឆ្មា"),
        ("my", "ခွေးကကြောင်ကိုမြင်"),
        ("lo", "ໝາເຫັນແມວ"),
    ],
)
def test_script_without_spaces_is_scored_by_character(language, text):
    assert metrics.compute_bleu(metrics.compute_bleu_statistics([text], [text[:-1]], language)) > 50


def test_bootstrap_handles_resample_with_zero_score():
    report = metrics.evaluate([*REFERENCES[:2], "OK"], [*REFERENCES[:2], "Ja"], "de")
    assert report["bleu"] == pytest.approx(
        sacrebleu.corpus_bleu([*REFERENCES[:2], "OK"], [[*REFERENCES[:2], "Ja"]]).score
    )
    assert report["bleu_interval"] > 0 and report["chrf_interval"] > 0
