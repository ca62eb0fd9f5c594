"""`torchnmt export --format pt2`: its programs, and the manual's search loop around them."""

import re
import shutil

import numpy as np
import pytest
import torch

from tests.support.builders import (
    ARCHITECTURE_VARIANTS,
    create_random_ids,
    create_random_weights,
    create_small_config,
)
from tests.support.engines import create_reference_engine
from tests.support.processes import ROOT, run_python
from torchnmt.export import pt2


def test_the_manuals_loop_runs_without_this_project(command, demo_model, tmp_path):
    out = tmp_path / "model-pt2"
    result = command("torchnmt", "export", demo_model, "--format", "pt2", "--out", out).assert_success()
    assert "Parity with JAX holds" in result.err
    assert all(bytes(ROOT) not in path.read_bytes() for path in out.iterdir())
    manual = (ROOT / "docs/serving.md").read_text(encoding="utf-8")
    (example,) = (
        code for code in re.findall(r"```python\n(.*?)```", manual, re.DOTALL) if "torch.export" in code
    )
    preamble = "import os, sys\nsys.modules.update(nmtcore=None, torchnmt=None)\nos.chdir(sys.argv[1])\n"
    assert run_python("-c", preamble + example, tmp_path) == "Der Hund sieht die Katze.\n"
    command("torchnmt", "translate", out).assert_usage_error("--format pt2")


@pytest.mark.parametrize("variant", ["post_norm", "local_relative", "linear"])
def test_the_programs_match_teacher_forcing_at_any_shape(variant):
    config = create_small_config(
        **ARCHITECTURE_VARIANTS[variant] | {"encoder_layers": 1, "decoder_layers": 1}
    )
    weights = create_random_weights(config)
    scorer = pt2.ProgramScorer(pt2.serialize_programs(config, weights), config)
    engine = create_reference_engine(config, weights)
    for source_lengths, target_lengths in (([1], [1]), ([5, 150, 1, 2], [40, 3, 9, 1])):
        source, target = create_random_ids(source_lengths), create_random_ids(target_lengths)
        np.testing.assert_allclose(scorer.score(source, target), engine.score(source, target), atol=1e-5)

    decoder = scorer.decoder
    source_mask, cross_kv, self_kv = scorer.encoder(torch.tensor(source))
    tokens, parents = torch.arange(4, 8), torch.tensor([2, 2, 0])
    self_kv = decoder(tokens, tokens * 0, source_mask, cross_kv, self_kv)[1]
    expected = decoder(tokens, tokens * 0 + 1, source_mask, cross_kv, self_kv)[0][parents]
    reordered = source_mask[parents], cross_kv[:, :, parents], self_kv[:, :, parents]
    torch.testing.assert_close(decoder(tokens[parents], parents * 0 + 1, *reordered)[0], expected)


def test_programs_that_disagree_with_the_probe_are_not_written(command, demo_model, tmp_path, monkeypatch):
    monkeypatch.setattr(pt2, "serialize_programs", lambda config, weights: {})
    monkeypatch.setattr(pt2.ProgramScorer, "__init__", lambda *arguments: None)
    monkeypatch.setattr(pt2.ProgramScorer, "score", lambda self, source, target: np.zeros(target.shape))
    result = command("torchnmt", "export", demo_model, "--format", "pt2", "--out", tmp_path / "out")
    result.assert_usage_error("parity failed")
    assert not (tmp_path / "out").exists()


def test_export_overwrites_no_model_and_rejects_int8(command, demo_model, tmp_path):
    other_model = shutil.copytree(demo_model, tmp_path / "other")
    arguments = "torchnmt", "export", demo_model, "--format", "pt2", "--out"
    command(*arguments, other_model).assert_usage_error("is not a pt2 export")
    command(*arguments, tmp_path / "out", "--int8").assert_usage_error("float32")
