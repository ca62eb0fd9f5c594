"""CTranslate2 as a benchmark engine. This module runs in .venv-peers, where jaxnmt is not installed."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ctranslate2
import numpy as np
import safetensors.numpy
import sentencepiece
from ctranslate2.specs import TransformerSpec

# CTranslate2 sublayer -> (jaxnmt's residual block, which holds the norm; jaxnmt's projections)
SUBLAYERS = {
    "self_attention": ("self_residual", ["self_attention.query_key_value", "self_attention.output"]),
    "attention": (
        "cross_residual",
        ["cross_attention.query", "cross_attention.key_value", "cross_attention.output"],
    ),
    "ffn": ("feed_forward_residual", ["feed_forward.expand", "feed_forward.contract"]),
}


def convert_model(model_directory: Path, output_directory: Path) -> None:
    """Convert a pre-norm ReLU model with tied embeddings, such as t5-small, through the spec API."""
    config = json.loads((model_directory / "config.json").read_text())["model"]
    assert (config["norm_place"], config["activation"], config["tie_output"]) == ("pre", "relu", True)
    weights = safetensors.numpy.load_file(model_directory / "model.safetensors")
    has_relative_positions = config["positions"] == "relative"
    spec = TransformerSpec.from_config(
        (config["encoder_layers"], config["decoder_layers"]),
        config["heads"],
        relative_attention_bias=has_relative_positions,
        rms_norm=config["norm"] == "rms",
    )

    def copy_weights(module_spec: Any, prefix: str, **suffixes: str) -> None:
        """For each `attribute=suffix`, set the attribute to the weight `prefix.suffix`, if that exists."""
        for attribute, suffix in suffixes.items():
            if f"{prefix}.{suffix}" in weights:
                setattr(module_spec, attribute, weights[f"{prefix}.{suffix}"])

    embeddings = weights["embeddings.target"]
    for module_spec in (spec.encoder.embeddings[0], spec.decoder.embeddings, spec.decoder.projection):
        module_spec.weight = embeddings
    if config["scale_output"]:
        spec.decoder.scale_outputs = config["width"] ** -0.5
    for stack_name, stack in (("encoder", spec.encoder), ("decoder", spec.decoder)):
        stack.scale_embeddings = config["scale_embeddings"]
        copy_weights(stack.layer_norm, f"{stack_name}.final_norm", gamma="gain", beta="bias")
        if not has_relative_positions:
            stack.position_encodings.encodings = np.load(output_directory.with_suffix(".positions.npy"))
        for index, layer in enumerate(stack.layer):
            prefix = f"{stack_name}.layers.{index}"
            for sublayer_name, (residual, projections) in SUBLAYERS.items():
                if (sublayer := getattr(layer, sublayer_name, None)) is None:
                    continue
                copy_weights(sublayer.layer_norm, f"{prefix}.{residual}.norm", gamma="gain", beta="bias")
                is_feed_forward = sublayer_name == "ffn"
                linears = [sublayer.linear_0, sublayer.linear_1] if is_feed_forward else sublayer.linear
                for linear, projection in zip(linears, projections, strict=True):
                    copy_weights(linear, f"{prefix}.{projection}", weight="weight", bias="bias")
                if not is_feed_forward and not config["scale_attention"]:
                    sublayer.queries_scale = 1.0
            if has_relative_positions:
                attention = layer.self_attention
                attention.relative_attention_bias = weights[f"{stack_name}.visibility.relative_bias"]
                attention.relative_attention_max_distance = np.int32(config["relative_distance"])

    tokenizer = sentencepiece.SentencePieceProcessor(str(model_directory / "tokenizer.model"))
    tokens = [
        tokenizer.id_to_piece(token_id) if token_id < len(tokenizer) else f"<extra_{token_id}>"
        for token_id in range(len(embeddings))
    ]
    spec.register_source_vocabulary(tokens)
    spec.register_target_vocabulary(tokens)
    spec.config.decoder_start_token = spec.config.bos_token = tokens[config["vocabulary"]["start_id"]]
    spec.config.layer_norm_epsilon = config["norm_epsilon"]
    spec.validate()
    spec.optimize(quantization="int8")
    output_directory.mkdir()
    spec.save(str(output_directory))


def load_translator(job: dict[str, Any]) -> Callable[[list[str]], list[str]]:
    """Return a translate function. The model in job["directory"] is converted once, to job["path"]."""
    model_directory, converted_directory = Path(job["directory"]), Path(job["path"])
    if not converted_directory.exists():
        convert_model(model_directory, converted_directory)
    prefix = json.loads((model_directory / "config.json").read_text())["tokenizer"]["source_prefix"]
    tokenizer = sentencepiece.SentencePieceProcessor(str(model_directory / "tokenizer.model"))
    translator = ctranslate2.Translator(
        str(converted_directory),
        compute_type="int8",
        inter_threads=job["workers"],
        intra_threads=job["threads"],
    )

    def translate(texts: list[str]) -> list[str]:
        tokens = tokenizer.encode([prefix + text for text in texts], out_type=str, add_eos=True)
        results = translator.translate_batch(
            tokens,
            beam_size=job["beam"],
            max_batch_size=job["batch_size"],
            max_decoding_length=3 * max(map(len, tokens)) + 10,
        )
        return [
            tokenizer.decode([piece for piece in result.hypotheses[0] if piece != "<unk>"])
            for result in results
        ]

    return translate
