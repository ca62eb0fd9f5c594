"""The parity probe: JAX's outputs on a few inputs, which the Torch twin must reproduce.

Its inputs are fixed here and never come from the corpus, which may be private.
"""

import hashlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nmtcore.errors import UserError, check_format_version, report_damaged_file
from nmtcore.inference.engine import Engine, pad_sequences
from nmtcore.inference.search_options import DEFAULT_BEAM, DEFAULT_PRUNE, SearchOptions
from nmtcore.model.directory import PROBE_FILE, Model, read_tensors
from nmtcore.model.weights import Weights, format_names
from nmtcore.settings import Settings

FORMAT_VERSION = 1
TOLERANCE = 1e-4
_TEXTS = ("A dog runs.", "Two girls see the old man.", "Größe: 10² €")
_MAX_SHORT_INPUT_LENGTH = 16
_LONG_INPUT_LENGTH = 128
_BEAM_SEARCH = SearchOptions(beam=4, n_best=4, shortlist=False, max_length_ratio=1, max_length_extra=8)
# Explicit values, so that a stored probe stays valid if a later release changes the defaults.
_DEFAULT_SEARCH = _BEAM_SEARCH.model_copy(update={"beam": DEFAULT_BEAM, "prune": DEFAULT_PRUNE, "n_best": 1})
_INPUT_NAMES = "source", "target", "long_source", "long_target"
_OUTPUT_NAMES = (
    "encoder_states",
    "encoder_attention",
    "decoder_attention",
    "cross_attention",
    "logits",
    "long_input_log_probabilities",
)
Scorer = Callable[[np.ndarray, np.ndarray], np.ndarray]  # as `Engine.score`


class ParityError(UserError):
    pass


def _hash_weights(weights: Weights) -> str:
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(np.ascontiguousarray(weights[name]).data)
    return digest.hexdigest()


def _encode_texts(model: Model, texts: list[str]) -> Weights:
    config, tokenizer = model.metadata.model, model.tokenizer
    max_length = min(_MAX_SHORT_INPUT_LENGTH, config.max_positions)
    sides = {"source": tokenizer.encode_source(texts), "target": tokenizer.encode_target(texts[::-1])}
    return {
        side: pad_sequences([ids[-max_length:] for ids in rows], config.vocabulary.pad_id)
        for side, rows in sides.items()
    }


def _compute_outputs(engine: Engine, inputs: Weights, pad_id: int) -> Weights:
    source, target = inputs["source"], inputs["target"]
    trace = engine.trace(source, target)
    source_mask, target_mask = source != pad_id, target != pad_id
    return {
        "encoder_states": trace.encoder_states[source_mask],
        "encoder_attention": trace.encoder_attention * source_mask[:, None, :, None],
        "decoder_attention": trace.decoder_attention * target_mask[:, None, :, None],
        "cross_attention": trace.cross_attention * target_mask[:, None, :, None],
        # Only each row's last position, which depends on all earlier ones, to keep the probe small.
        "logits": trace.logits[np.arange(len(target)), target_mask.sum(1) - 1],
        "long_input_log_probabilities": engine.score(inputs["long_source"], inputs["long_target"]),
    }


def create_probe(model: Model, engine: Engine) -> Weights:
    """The probe's tensors: the inputs, the outputs of `engine` on them, and a JSON header."""
    config, vocabulary = model.metadata.model, model.metadata.model.vocabulary
    inputs = _encode_texts(model, list(_TEXTS))
    for side, size in (("source", vocabulary.source_size), ("target", vocabulary.target_size)):
        non_pad_ids = np.setdiff1d(np.arange(size), [vocabulary.pad_id])
        inputs[f"long_{side}"] = np.random.default_rng(0).choice(
            non_pad_ids, (1, min(_LONG_INPUT_LENGTH, config.max_positions))
        )
    header = {
        "format_version": FORMAT_VERSION,
        "texts": _TEXTS,
        "search": _BEAM_SEARCH.model_dump(),
        "default_search": _DEFAULT_SEARCH.model_dump(),
        "weights_sha256": _hash_weights(model.weights),
    }
    probe = inputs | _compute_outputs(engine, inputs, vocabulary.pad_id)
    for name, options in (("beam", _BEAM_SEARCH), ("default", _DEFAULT_SEARCH)):
        probe[f"{name}_ids"], probe[f"{name}_scores"] = engine.search(inputs["source"], options)
    probe["header"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    return {name: np.ascontiguousarray(value) for name, value in probe.items()}


class _Header(Settings):
    format_version: int
    texts: list[str]
    search: SearchOptions
    default_search: SearchOptions | None = None  # The first release did not store this search.
    weights_sha256: str


def _read_header(probe: Weights, origin: object) -> _Header:
    with report_damaged_file(origin, "delete it, and run `jaxnmt verify` on the model to make a new probe"):
        values = json.loads(probe["header"].tobytes())
        check_format_version(values.get("format_version"), FORMAT_VERSION, origin)
        header = _Header.model_validate(values)
        searches = ["beam", "default"] if header.default_search else ["beam"]
        result_names = [f"{search}_{kind}" for search in searches for kind in ("ids", "scores")]
        if missing := {*_INPUT_NAMES, *_OUTPUT_NAMES, *result_names} - probe.keys():
            raise ValueError(f"it lacks the tensors {format_names(missing)}")
    return header


def read_probe(directory: Path) -> Weights | None:
    if not (path := directory / PROBE_FILE).exists():
        return None
    probe = read_tensors(path)
    _read_header(probe, path)
    return probe


def _rescore_hypotheses(
    score: Scorer, source: np.ndarray, ids: np.ndarray, options: SearchOptions, pad_id: int
) -> np.ndarray:
    """The scores [batch, n_best] of the hypotheses `ids` [batch, n_best, length], by teacher forcing."""
    targets = ids.reshape(-1, ids.shape[-1])
    log_probs = score(source.repeat(ids.shape[1], 0), targets).sum(1)
    lengths = (targets != pad_id).sum(1)
    scores = np.where(lengths > 0, log_probs / np.maximum(lengths, 1) ** options.length_penalty, -np.inf)
    return scores.reshape(ids.shape[:2])


def _check_search(
    engine: Engine,
    source: np.ndarray,
    options: SearchOptions,
    expected: Sequence[np.ndarray] | None,
    pad_id: int,
) -> bool:
    """Whether the search returns the `expected` ids and scores. Different ids pass only if they tie."""
    ids, scores = engine.search(source, options)
    expected_ids, expected_scores = expected or (None, scores)
    if scores.shape != expected_scores.shape:
        return False
    if expected_ids is not None and _strip_padding(ids, pad_id) == _strip_padding(expected_ids, pad_id):
        return np.allclose(scores, expected_scores, rtol=TOLERANCE, atol=TOLERANCE)
    hypotheses = [[tuple(row) for row in _strip_padding(n_best, pad_id) if row] for n_best in ids]
    if any(len(set(n_best)) < len(n_best) for n_best in hypotheses):
        return False
    # A tie: the scores are equal, and teacher forcing confirms them for both searches' hypotheses.
    return np.allclose(scores, expected_scores, rtol=0, atol=TOLERANCE) and all(
        np.allclose(
            _rescore_hypotheses(engine.score, source, tied_ids, options, pad_id),
            scores,
            rtol=TOLERANCE,
            atol=TOLERANCE,
        )
        for tied_ids in (ids, expected_ids)
        if tied_ids is not None
    )


def _check_tensor(name: str, actual: np.ndarray, expected: np.ndarray) -> float:
    error = compute_relative_error(actual, expected)
    if not error <= TOLERANCE:
        raise ParityError(f"parity failed: {name} differs from JAX's by {error:.1e} (limit {TOLERANCE:.0e})")
    return error


def check_probe(probe: Weights, model: Model, engine: Engine) -> dict[str, float]:
    """Replay the probe on `engine`. Returns each tensor's relative error, or raises ParityError."""
    header, vocabulary = _read_header(probe, PROBE_FILE), model.metadata.model.vocabulary
    pad_id = vocabulary.pad_id
    sizes = {"long_source": vocabulary.source_size, "long_target": vocabulary.target_size}
    sizes |= {name: vocabulary.target_size for name in probe if name.endswith("_ids")}
    if any(probe[name].max(initial=0) >= size for name, size in sizes.items()):
        raise ParityError(
            f"parity failed: {PROBE_FILE} has ids outside the vocabulary, so it belongs to another model"
        )
    if any(not np.array_equal(ids, probe[side]) for side, ids in _encode_texts(model, header.texts).items()):
        raise ParityError("parity failed: the tokenizer returns different ids than when the model was saved")
    outputs = _compute_outputs(engine, probe, pad_id)
    errors = {name: _check_tensor(name, actual, probe[name]) for name, actual in outputs.items()}
    for name, options in (("beam", header.search), ("default", header.default_search)):
        expected = (probe[f"{name}_ids"], probe[f"{name}_scores"]) if options else None
        if not _check_search(engine, probe["source"], options or _DEFAULT_SEARCH, expected, pad_id):
            raise ParityError(f"parity failed: {name} search's translations or scores differ from JAX's")
    # The inputs do not exercise every weight, such as a rare token's embedding.
    if _hash_weights(model.weights) != header.weights_sha256:
        raise ParityError("parity failed: the weights are not those that JAX saved (their checksum differs)")
    return errors


def check_probe_scores(probe: Weights, score: Scorer, pad_id: int) -> dict[str, float]:
    """Replay the probe by teacher forcing alone, for a program that has no search."""
    options = _read_header(probe, PROBE_FILE).search
    is_hypothesis = np.isfinite(probe["beam_scores"])
    beam_scores = _rescore_hypotheses(score, probe["source"], probe["beam_ids"], options, pad_id)
    long_scores = score(probe["long_source"], probe["long_target"])
    return {
        name: _check_tensor(name, actual, expected)
        for name, actual, expected in (
            ("beam_scores", beam_scores[is_hypothesis], probe["beam_scores"][is_hypothesis]),
            ("long_input_log_probabilities", long_scores, probe["long_input_log_probabilities"]),
        )
    }


class Drift(NamedTuple):
    logits: float  # the maximum absolute error, relative to the largest logit
    top1_agreement: float  # the fraction of positions whose argmax token is unchanged


def measure_drift(model: Model, reference: Engine, low_precision: Engine) -> Drift:
    """Compare `low_precision` with `reference`, teacher-forced on the reference's probe translations."""
    source = _encode_texts(model, list(_TEXTS))["source"]
    target = reference.search(source, _BEAM_SEARCH)[0][:, 0]
    target_mask = target != model.metadata.model.vocabulary.pad_id
    expected, actual = (
        engine.trace(source, target).logits[target_mask] for engine in (reference, low_precision)
    )
    return Drift(
        compute_relative_error(actual, expected), float((expected.argmax(-1) == actual.argmax(-1)).mean())
    )


def _strip_padding(ids: np.ndarray, pad_id: int) -> list[list[int]]:
    return [row[row != pad_id].tolist() for row in ids.reshape(-1, ids.shape[-1])]


def compute_relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """The maximum absolute error over the maximum magnitude of `expected`; inf if the shapes differ."""
    if actual.shape != expected.shape:
        return float("inf")
    return float(np.abs(actual - expected).max() / max(np.abs(expected).max(), 1e-30))
