"""Fine-tuning: `--init`, general data, frozen modules, LoRA and the domain classifier."""

import re
import shutil

import jax
import numpy as np
import optax
import pytest
import torch

import torchnmt
from jaxnmt.cli.data_options import build_overrides
from jaxnmt.config.overrides import apply_overrides
from jaxnmt.config.recipes import read_recipe
from jaxnmt.config.schema import OptimizerConfig, TrainConfig
from jaxnmt.config.task_schema import AdaptConfig
from jaxnmt.data.demo_grammar import generate_demo_splits
from jaxnmt.data.loader import DataLoader, LoaderPosition
from jaxnmt.data.packing import Batch, BatchPacker, PackedSequences
from jaxnmt.model.params import params_to_weights, weights_to_params
from jaxnmt.model.transformer import Transformer
from jaxnmt.training.loss import Objective, compute_summed_loss
from jaxnmt.training.optimizer import build_optimizer, compute_learning_rate
from jaxnmt.training.step import TrainStep
from nmtcore.model.directory import load_model
from tests.support.builders import (
    EOS_ID,
    PAD_ID,
    create_random_weights,
    create_small_config,
    prepare_run,
    write_pairs,
)

PAIRS = generate_demo_splits()["train"]
# In-domain sources and targets end in " !", which distinguishes them from the general pairs.
DOMAIN_PAIRS = [(source[:-1] + " !", target[:-1] + " !") for source, target in PAIRS[:300]]
WEIGHTS = create_random_weights(create_small_config(encoder_layers=1, decoder_layers=1))


def write_corpus_flags(directory, pairs, name="train", prefix="", **options):
    """Write `pairs` to two files, and return the flags --PREFIXsource and --PREFIXtarget."""
    paths = write_pairs(directory, pairs, name, **options)
    return [argument for side, path in paths.items() for argument in (f"--{prefix}{side}", path)]


def test_fine_tuning_improves_in_domain_bleu_reports_general_bleu_and_exports(command, demo_model, tmp_path):
    initial_model = shutil.copytree(demo_model, tmp_path / "initial")
    run = tmp_path / "run"
    arguments = [
        *write_corpus_flags(tmp_path, DOMAIN_PAIRS),
        *write_corpus_flags(tmp_path, PAIRS[300:600], "general", "general-"),
    ]
    arguments += [
        "--init",
        initial_model,
        "--out",
        run,
        "adapt.adversarial=0.1",
        "optimizer.learning_rate=0.03",
    ]
    stderr = command("jaxnmt", "train", *arguments, "train.batch_tokens=512").assert_success().err
    scores = {
        domain: (float(before), float(after))
        for domain, before, after in re.findall(r"(\S+) greedy BLEU: (\S+) before, (\S+) after", stderr)
    }
    assert "Recipe: adapt" in stderr
    assert scores["In-domain"][1] > scores["In-domain"][0] + 10
    assert scores["General"][1] > 80
    assert (
        "Parity with JAX holds"
        in command("torchnmt", "export", run / "model", "--out", tmp_path / "m.pt").err
    )
    assert torchnmt.load(tmp_path / "m.pt").translate([PAIRS[700][0][:-1] + " !"])[0].text.endswith("!")

    shutil.rmtree(initial_model)  # Resuming needs only the run.
    resumed_stderr = command("jaxnmt", "train", *arguments).assert_success().err
    assert stderr.splitlines()[-2:] == resumed_stderr.splitlines()[-2:]


def test_the_initial_model_is_saved_if_fine_tuning_does_not_improve_it(command, demo_model, tmp_path):
    misaligned_pairs = [
        (source, target) for (source, _), (_, target) in zip(PAIRS[:60], PAIRS[60:], strict=False)
    ]
    arguments = [
        *write_corpus_flags(tmp_path, misaligned_pairs, languages=("src", "tgt")),
        *write_corpus_flags(tmp_path, PAIRS[200:230], "valid", "valid-"),
    ]
    options = ["optimizer.learning_rate=0.1", "train.steps=10", "train.batch_tokens=512", "adapt.lora_rank=2"]
    result = command("jaxnmt", "train", "--init", demo_model, "--out", tmp_path / "run", *arguments, *options)
    assert "Saved the starting model" in result.assert_success().err
    saved, initial = load_model(tmp_path / "run/model"), load_model(demo_model)
    assert saved.metadata.directions == initial.metadata.directions
    np.testing.assert_equal(saved.weights, initial.weights)


@pytest.mark.parametrize(
    ("languages", "options", "cause"),
    [
        (("en", "fr"), [], "translates en to de, but the corpus's target language is 'fr'"),
        (("en", "de"), ["model.width=32"], "model.width cannot be 32"),
        (("en", "de"), ["adapt.adversarial=1"], "needs general data"),
        (("en", "de"), ["adapt.freeze=encoder,decoder", "adapt.lora_rank=2"], "nothing to train"),
        (("en", "de"), ["adapt.freeze=layers"], "adapt.freeze"),
        (("en", "de"), ["adapt.init=nowhere"], "there is no model at nowhere"),
    ],
)
def test_invalid_options_are_reported(command, demo_model, tmp_path, languages, options, cause):
    flags = write_corpus_flags(tmp_path, DOMAIN_PAIRS, languages=languages)
    command(
        "jaxnmt", "train", "--init", demo_model, "--out", tmp_path / "run", *flags, *options
    ).assert_usage_error(cause)
    assert not (tmp_path / "run").exists()


def test_general_files_with_swapped_language_suffixes_are_rejected(command, demo_model, tmp_path):
    flags = [
        *write_corpus_flags(tmp_path, DOMAIN_PAIRS),
        *write_corpus_flags(tmp_path, PAIRS[:50], "general", "general-", languages=("de", "en")),
    ]
    command("jaxnmt", "train", "--init", demo_model, "--out", tmp_path / "run", *flags).assert_usage_error(
        "named de to en"
    )


def test_general_data_is_added_to_the_recipe_corpus():
    overrides = build_overrides([], {"general_source": "g.en", "general_target": "g.de"})
    config = apply_overrides(read_recipe("demo"), overrides)
    for data in (config.data, apply_overrides(config.model_dump(), overrides).data):  # first run, resumed run
        assert (data.dataset, [entry.general for entry in data.corpora]) == ("demo", [True])


def test_general_data_is_mixed_flagged_and_validated_separately(tmp_path):
    general = write_pairs(tmp_path, PAIRS[300:1500], "general") | {"general": True}
    data_config = write_pairs(tmp_path, DOMAIN_PAIRS) | {"corpora": [general], "general_share": 0.25}
    config, tokenizer, data = prepare_run(tmp_path / "run", data_config, adapt={"adversarial": 1})
    loader = DataLoader(data, tokenizer, config, BatchPacker(PAD_ID, 2048))
    assert loader.sampling_weights == pytest.approx([0.75, 0.25])
    assert set(*data.get_validation_pairs().values()) <= set(DOMAIN_PAIRS)
    assert set(*data.get_validation_pairs(general=True).values()) <= set(PAIRS[1300:1500])
    batch, _ = next(loader.iterate_batches(LoaderPosition()))
    eos_positions = np.argwhere(batch.source.ids == EOS_ID)
    last_ids = [int(batch.source.ids[row, column - 1]) for row, column in eos_positions]
    is_in_domain = [tokenizer.decode([token_id]).endswith("!") for token_id in last_ids]
    assert is_in_domain == [not batch.is_general[row, column] for row, column in eos_positions]
    assert 0 < sum(is_in_domain) < len(is_in_domain)


def run_optimizer(adapt, gradients, config):
    """Return the optimiser's initial state, and WEIGHTS after one update for each of `gradients`."""
    optimizer = build_optimizer(config, 10, AdaptConfig(init="model", **adapt))
    params = weights_to_params(WEIGHTS)
    initial_state = state = jax.jit(optimizer.init)(params)
    update = jax.jit(optimizer.update)
    for gradient in gradients:
        updates, state = update(weights_to_params(gradient), state, params)
        params = optax.apply_updates(params, updates)
    return initial_state, params_to_weights(params)


def test_frozen_modules_are_unchanged_and_relative_updates_scale_with_tensor_rms():
    config = OptimizerConfig(
        name="adamw", relative=True, learning_rate=0.01, warmup=0, weight_decay=0, clip_norm=None
    )
    _, after = run_optimizer({"freeze": "embeddings,encoder"}, [WEIGHTS], config)
    for name, before in WEIGHTS.items():
        expected_change = 0.01 * np.sqrt(np.mean(before**2)) if name.startswith("decoder") else 0
        assert np.median(np.abs(after[name] - before)) == pytest.approx(expected_change, rel=1e-3), name


def test_lora_updates_match_low_rank_factors_in_torch():
    config = OptimizerConfig(learning_rate=0.01, warmup=0, weight_decay=0, clip_norm=None)
    gradients = [{name: np.cos(value * step) for name, value in WEIGHTS.items()} for step in (1, 2, 3)]
    initial_state, after = run_optimizer({"lora_rank": 2}, gradients, config)
    name = "decoder.layers.0.feed_forward.expand.weight"
    state = initial_state["model"]
    param_name = name.replace("layers.", "layers_")
    up, down = (
        torch.tensor(np.array(state.factors[param_name][factor]), requires_grad=True)
        for factor in ("up", "down")
    )
    gain = float(state.gains[param_name])
    optimizer = torch.optim.Adam([up, down], betas=(0.9, 0.98))
    for step, gradient in enumerate(gradients):
        optimizer.param_groups[0]["lr"] = float(compute_learning_rate(config, 10, step))
        optimizer.zero_grad()
        (gain * up @ down * torch.tensor(gradient[name])).sum().backward()
        optimizer.step()
    np.testing.assert_allclose(after[name] - WEIGHTS[name], (gain * up @ down).detach(), atol=1e-6)
    changed_names = {name for name in WEIGHTS if (after[name] != WEIGHTS[name]).any()}
    assert changed_names == {name for name in WEIGHTS if name.endswith(".weight")}


def test_gradient_reversal_lowers_domain_classification_accuracy():
    """Two domains have disjoint source ids and equal targets. A linear classifier tests each encoder."""
    config = create_small_config(encoder_layers=1, decoder_layers=1, dropout=0.0)
    rng = np.random.default_rng(0)
    model = Transformer(config)

    def create_batch(row_count):
        base_ids = rng.integers(4, 12, (row_count, 4))
        is_general = rng.random((row_count, 1)) < 0.5
        segments = np.ones_like(base_ids)
        sides = (
            PackedSequences(ids, segments, segments.cumsum(1) - 1)
            for ids in (base_ids + 8 * is_general, base_ids + 20)
        )
        return Batch(*sides, is_general=is_general.repeat(4, 1))

    def measure_domain_accuracy(strength):
        optimizer = build_optimizer(
            OptimizerConfig(name="adamw", learning_rate=0.003, warmup=0, decay="linear"), 800
        )
        step = TrainStep(model, optimizer, TrainConfig(), Objective(adversarial_weight=strength))

        @jax.jit
        def train_step(params, state, batch):
            gradients = jax.grad(compute_summed_loss)(params, model, batch, step.objective, None)
            updates, state = optimizer.update(gradients, state, params)
            return optax.apply_updates(params, updates), state

        params, state = step.init_state(create_random_weights(config))
        for _ in range(800):
            params, state = train_step(params, state, create_batch(32))
        test_batch = create_batch(2000)
        encode = jax.jit(lambda params: model.bind({"params": params}).encode(test_batch.source)[0])
        states = np.asarray(encode(params)).mean(1)
        features, labels = np.c_[states, np.ones(2000)], test_batch.is_general[:, 0]
        coefficients = np.linalg.lstsq(features[:1000], labels[:1000] - 0.5)[0]
        return ((features[1000:] @ coefficients > 0) == labels[1000:]).mean()

    baseline_accuracy = measure_domain_accuracy(0.0)
    adversarial_accuracy = measure_domain_accuracy(1.0)
    assert baseline_accuracy > 0.95 and adversarial_accuracy < baseline_accuracy - 0.15
