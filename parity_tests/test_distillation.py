"""Distillation, with Torch and transformers as its oracles."""

import json
import shutil

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import torchnmt
from jaxnmt.data.demo_grammar import generate_demo_splits
from jaxnmt.data.loader import DataLoader, LoaderPosition
from jaxnmt.data.packing import BatchPacker
from jaxnmt.distillation.vocabulary_trimming import trim_vocabulary
from jaxnmt.run.directory import RunDirectory
from jaxnmt.run.metrics_log import read_metrics
from jaxnmt.run.setup import load_prepared_run
from jaxnmt.training.loss import compute_distillation_loss
from jaxnmt.training.soft_labels import load_or_compute_soft_labels, map_ids_to_teacher
from nmtcore.huggingface.importer import import_model
from nmtcore.inference.probe import compute_relative_error
from nmtcore.model.directory import load_model, save_model
from parity_tests.checkpoints import build_marian, build_t5
from tests.support.builders import write_pairs

PAIRS = generate_demo_splits()["train"]
SHORT_RUN_OVERRIDES = [
    "train.steps=10",
    "train.batch_tokens=256",
    "train.log_every=1",
    "optimizer.name=adamw",
    "distill.beam=1",
    "train.validate_every=10",
    "train.checkpoint_every=10",
    "model.encoder_layers=1",
]


@pytest.mark.parametrize(("k", "temperature"), [(30, 1.0), (4, 2.5)])
def test_the_distillation_loss_and_its_gradient_match_torch(k, temperature):
    student, teacher = torch.randn(2, 7, 30, generator=torch.Generator().manual_seed(0)) * 3
    logits, ids = teacher.topk(k)
    masked_logits = torch.full_like(teacher, -torch.inf).scatter(1, ids, logits)
    student_log_probs = (student.requires_grad_() / temperature).log_softmax(-1)
    expected = temperature**2 * F.kl_div(
        student_log_probs, (masked_logits / temperature).softmax(-1), reduction="sum"
    )
    expected.backward()
    actual, gradient = jax.value_and_grad(
        lambda x: compute_distillation_loss(x, ids.numpy(), logits.numpy(), temperature).sum()
    )(student.detach().numpy())
    assert float(actual) == pytest.approx(expected.item(), rel=1e-5)
    assert compute_relative_error(np.asarray(gradient), student.grad.numpy()) < 1e-5


@pytest.mark.parametrize("kind", ["native", "t5", "marian", "marian_separate"])
def test_a_trimmed_vocabulary_preserves_segmentation_and_encodes_unseen_text(kind, demo_model, tmp_path):
    if kind == "t5":
        build_t5(tmp_path)
    elif kind != "native":
        build_marian(tmp_path, separate=kind == "marian_separate")
    teacher = load_model(demo_model) if kind == "native" else import_model(str(tmp_path))
    original = teacher.tokenizer
    original_vocabulary = teacher.metadata.model.vocabulary
    trimmed, trimmed_vocabulary = trim_vocabulary(original, original_vocabulary, PAIRS[:2])

    assert trimmed.matches_vocabulary(trimmed_vocabulary)
    assert trimmed_vocabulary.target_size < original_vocabulary.target_size - 5
    for source, target in PAIRS[:2]:
        pieces, prefix_length = original.get_source_pieces(source)
        assert trimmed.get_source_pieces(source)[0] == pieces[prefix_length:]
        assert trimmed.get_target_pieces(*trimmed.encode_target([target])) == original.get_target_pieces(
            *original.encode_target([target])
        )
    unseen_texts = [target for _, target in PAIRS[2:200]] + ["Grüße 😀 10²"]
    assert list(map(trimmed.decode, trimmed.encode_target(unseen_texts))) == list(
        map(original.decode, original.encode_target(unseen_texts))
    )
    source_ids = np.concatenate(trimmed.encode_source([source for source, _ in PAIRS[:200]]))
    assert (
        trimmed_vocabulary.pad_id not in source_ids
        and max(trimmed_vocabulary.pad_id, *source_ids) < trimmed_vocabulary.source_size
    )
    if kind.startswith("marian"):
        assert json.loads(trimmed.files["vocab.json"])["<pad>"] == trimmed_vocabulary.pad_id
    for key in ("pad_id", "start_id", "end_id"):
        assert trimmed.get_target_pieces([getattr(trimmed_vocabulary, key)]) == original.get_target_pieces(
            [getattr(original_vocabulary, key)]
        )


def test_distilling_a_marian_checkpoint_end_to_end(command, tmp_path):
    oracle = build_marian(tmp_path / "hf", separate=True).eval()
    save_model(teacher := import_model(str(tmp_path / "hf")), tmp_path / "teacher")
    files = write_pairs(tmp_path, PAIRS[:40])
    run = RunDirectory(tmp_path / "run")
    arguments = [
        "--teacher",
        tmp_path / "teacher",
        "--out",
        run.path,
        "--source",
        files["source"],
        "--target",
        files["target"],
    ]
    arguments += [*SHORT_RUN_OVERRIDES, "distill.sequence_level=false", "distill.temperature=2"]
    table = command("jaxnmt", "distill", *arguments).assert_success().out
    sizes = {line.split()[0]: line.split()[4] for line in table.splitlines()[1:3]}
    assert list(sizes) == ["teacher", "student"]
    stage_one = RunDirectory(run.path / "stage1")
    assert [read_metrics(stage.metrics)[-1]["step"] for stage in (stage_one, run)] == [7, 3]
    student = load_model(run.model)
    assert sum(x.size for x in student.weights.values()) < sum(x.size for x in teacher.weights.values())
    assert (
        "Parity with JAX holds"
        in command("torchnmt", "export", run.model, "--int8", "--out", tmp_path / "m.pt").err
    )

    # A batch's soft labels equal transformers' top-k logits for the same pair.
    config, data = load_prepared_run(stage_one)
    labels = load_or_compute_soft_labels(config.distill, student, data, stage_one.soft_labels)
    teacher_ids = map_ids_to_teacher(student, teacher)
    loader = DataLoader(
        data, student.tokenizer, config, BatchPacker(student.metadata.model.vocabulary.pad_id, 1024), labels
    )
    batch, _ = next(loader.iterate_batches(LoaderPosition()))
    for row in range(3):
        segment_mask = batch.target.segments[row] == batch.target.segments[row].max()
        target = batch.target.ids[row, segment_mask]
        source = next(
            source
            for source, text in PAIRS[:40]
            if student.tokenizer.encode_target([text])[0] == target.tolist()
        )
        inputs = torch.tensor(teacher.tokenizer.encode_source([source]))
        logits, ids = (
            oracle(inputs, labels=torch.tensor(teacher_ids[target][None]).long())
            .logits[0][:, teacher_ids]
            .topk(8)
        )
        np.testing.assert_array_equal(batch.teacher_ids[row, segment_mask], ids)
        np.testing.assert_allclose(
            batch.teacher_logits[row, segment_mask], (logits - logits[:, :1]).detach(), atol=5e-3
        )

    # A run that was killed in stage two resumes to the same weights, and does not repeat stage one.
    shutil.rmtree(run.checkpoints / "3")
    shutil.rmtree(run.model)
    stderr = command("jaxnmt", "distill", *arguments).assert_success().err
    assert "Computing" not in stderr and stderr.count("Saved") == 1
    if jax.default_backend() == "cpu":  # A GPU's summation order is nondeterministic.
        np.testing.assert_equal(load_model(run.model).weights, student.weights)
    command("jaxnmt", "distill", *arguments, "distill.top_k=4").assert_usage_error("distill.top_k")


def test_a_student_with_a_new_vocabulary_trains_on_teacher_translations(command, demo_model, tmp_path):
    files = write_pairs(tmp_path, [(source, "Ein Satz, der nichts sagt.") for source, _ in PAIRS[:30]])
    sources = [source for source, _ in PAIRS[:60]]
    (tmp_path / "monolingual.txt").write_text(
        "\ufeff" + "\r\n\r\n".join(sources[30:] + sources[:30]), newline=""
    )
    arguments = ["--teacher", demo_model, "--source", files["source"], "--target", files["target"]]
    arguments += ["--monolingual", tmp_path / "monolingual.txt", "--out", tmp_path / "run"]
    options = ["distill.soft_weight=0", "distill.fine_tune=0", "tokenizer.pieces=400"]
    command("jaxnmt", "distill", *arguments, *SHORT_RUN_OVERRIDES, *options).assert_success()
    _, data = load_prepared_run(RunDirectory(tmp_path / "run"))
    training_pairs = {
        pair for corpus in data.texts.training for pair in data.texts.get_pairs(data.get_pair_indices(corpus))
    }
    held_out = {source for source, _ in next(iter(data.get_validation_pairs().values()))}
    sources = [source for source in sources if source not in held_out]
    translations = [result.text for result in torchnmt.load(demo_model).translate(sources, beam=1)]
    assert training_pairs == set(zip(sources, translations, strict=True))
    metadata = json.loads((tmp_path / "run/model/config.json").read_text())
    assert metadata["model"]["vocabulary"]["target_size"] == 400


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["distill.teacher="], "give --teacher"),
        (["augment.casing=0.1"], "only word_dropout"),
        (["--target-lang", "fr"], "translates en to de"),
        (["--monolingual", "missing.txt"], "missing.txt"),
    ],
)
def test_invalid_options_are_reported(command, demo_model, tmp_path, options, cause):
    files = write_pairs(tmp_path, PAIRS[:30])
    arguments = ["--teacher", demo_model, "--source", files["source"], "--target", files["target"]]
    command("jaxnmt", "distill", *arguments, "--out", tmp_path / "run", *options).assert_usage_error(cause)
