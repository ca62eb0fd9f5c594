"""Import of Marian checkpoints, such as the opus-mt models."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from nmtcore.errors import UserError
from nmtcore.huggingface.checkpoint import Checkpoint, ImportOptions
from nmtcore.huggingface.tensors import Tensors
from nmtcore.languages import (
    Direction,
    canonicalize_language,
    find_language,
    get_script,
    is_macrolanguage,
    lowercase_code,
    match_languages,
    match_targets,
)
from nmtcore.model.config import ModelConfig
from nmtcore.model.directory import Model, ModelMetadata, load_tokenizer
from nmtcore.model.positions import compute_sinusoid_table
from nmtcore.model.tokenizer import LANGUAGE_TAG, TokenizerSpec
from nmtcore.model.weights import Weights, format_names

_UNDETERMINED = "und"  # ISO 639's code for an undetermined language
# Canonical module names, and the Hugging Face modules that are concatenated into each.
_LAYER_NAMES = {
    "self_attention.query_key_value": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "self_attention.output": ["self_attn.out_proj"],
    "self_residual.norm": ["self_attn_layer_norm"],
    "feed_forward.expand": ["fc1"],
    "feed_forward.contract": ["fc2"],
    "feed_forward_residual.norm": ["final_layer_norm"],
}
_CROSS_ATTENTION_NAMES = {
    "cross_attention.query": ["encoder_attn.q_proj"],
    "cross_attention.key_value": ["encoder_attn.k_proj", "encoder_attn.v_proj"],
    "cross_attention.output": ["encoder_attn.out_proj"],
    "cross_residual.norm": ["encoder_attn_layer_norm"],
}


def import_marian(checkpoint: Checkpoint, options: ImportOptions) -> Model:
    tokenizer_config = (
        checkpoint.read_json("tokenizer_config.json") if checkpoint.find_file("tokenizer_config.json") else {}
    )
    source_ids = checkpoint.read_json("vocab.json")
    target_ids = (
        checkpoint.read_json("target_vocab.json") if tokenizer_config.get("separate_vocabs") else source_ids
    )
    source_lang = _resolve_language(checkpoint, "source", options.source_lang, tokenizer_config)
    target_lang, tag = _resolve_target_language(checkpoint, options, tokenizer_config, source_ids)
    config = _convert_config(checkpoint, target_ids.get("<pad>", checkpoint.require_setting("pad_token_id")))
    weights = _convert_weights(checkpoint.tensors, config, checkpoint.name)

    # The model has one pad id. If a source piece has that id, swap it with the source's <pad>.
    pad_id = config.vocabulary.pad_id
    source_pad_id = source_ids.get("<pad>", pad_id)
    if source_pad_id != pad_id and not config.share_embeddings:
        table = weights["embeddings.source"]
        table = np.pad(table, [(0, config.vocabulary.source_size - len(table)), (0, 0)])
        table[[pad_id, source_pad_id]] = table[[source_pad_id, pad_id]]
        weights["embeddings.source"] = table
        swapped_ids = {pad_id: source_pad_id, source_pad_id: pad_id}
        source_ids = {piece: swapped_ids.get(token, token) for piece, token in source_ids.items()}

    spec = TokenizerSpec(kind="marian", source_prefix=tag if options.prefix is None else options.prefix)
    files = {name: checkpoint.require_file(name).read_bytes() for name in ("source.spm", "target.spm")}
    for name, ids in (("vocab.json", source_ids), ("target_vocab.json", target_ids)):
        files[name] = json.dumps(ids, ensure_ascii=False).encode()
    metadata = ModelMetadata(directions=(Direction(source_lang, target_lang),), model=config, tokenizer=spec)
    return Model(metadata, load_tokenizer(spec, files), weights)


def _resolve_language(
    checkpoint: Checkpoint, side: str, requested: str | None, tokenizer_config: Mapping[str, Any]
) -> str:
    """Return the language of `side` ("source" or "target"). `requested` must match the declared one."""
    declared = tokenizer_config.get(f"{side}_lang") or _UNDETERMINED
    if requested and find_language(declared) and not match_languages(requested, [declared]):
        raise UserError(f"the {side} language of {checkpoint.name} is {declared}, not {requested}")
    return requested or declared


def _find_tag_code(language: str, tag_codes: list[str]) -> str | None:
    """Return the entry of `tag_codes` that selects `language`, or None unless it is unique."""
    matching_codes = match_targets(language, tag_codes)
    # If a script has its own tag, as in cmn_Hans, the tag without a script had little training data.
    codes_with_script = [
        code
        for code in tag_codes
        if lowercase_code(code).endswith(f"-{get_script(language).lower()}")
        and match_targets(language, [code])
    ]
    has_specific_tag = len(matching_codes) == 1 and "-" in canonicalize_language(matching_codes[0])
    if codes_with_script and not has_specific_tag:
        matching_codes = codes_with_script
    return matching_codes[0] if len(set(map(canonicalize_language, matching_codes))) == 1 else None


def _resolve_target_language(
    checkpoint: Checkpoint,
    options: ImportOptions,
    tokenizer_config: Mapping[str, Any],
    source_ids: Mapping[str, int],
) -> tuple[str, str]:
    """Return the target language and its tag. Without a tag, a multilingual model's output is arbitrary."""
    tag_codes = [piece[2:-2] for piece in source_ids if LANGUAGE_TAG.fullmatch(piece)]
    declared = tokenizer_config.get("target_lang") or _UNDETERMINED
    requested = options.target_lang
    choices = format_names(tag_codes, 1000)
    if tag_codes and options.prefix and LANGUAGE_TAG.fullmatch(tag := options.prefix.strip()):
        if tag not in source_ids:
            raise UserError(f"{checkpoint.name} has no tag {tag}; its tags are for: {choices}")
        return requested or tag[2:-2], tag
    needs_tag = len(tag_codes) > 1 and options.prefix is None
    if requested and (
        exact_matches := [code for code in tag_codes if lowercase_code(code) == lowercase_code(requested)]
    ):
        return requested, f">>{exact_matches[0]}<<"
    if (requested or needs_tag) and (code := _find_tag_code(requested or declared, tag_codes)):
        return requested or declared, f">>{code}<<"
    # A vocabulary that is shared with the opposite direction has tags that this model never uses.
    has_one_target = (
        find_language(declared)
        and not is_macrolanguage(declared)
        and not match_languages(declared, tag_codes)
    )
    if needs_tag and not has_one_target:
        raise UserError(f"{checkpoint.name} has several target languages; give --target-lang: {choices}")
    return _resolve_language(checkpoint, "target", requested, tokenizer_config), ""


def _convert_config(checkpoint: Checkpoint, pad_id: int) -> ModelConfig:
    hf_config = checkpoint.config
    require_setting = checkpoint.require_setting
    for key in ("ffn_dim", "attention_heads"):
        if require_setting(f"encoder_{key}") != require_setting(f"decoder_{key}"):
            raise UserError(
                f"{checkpoint.name}: encoder_{key} and decoder_{key} differ, which is not supported"
            )
    is_shared = hf_config.get("share_encoder_decoder_embeddings", True)
    vocabulary_size = require_setting("vocab_size")
    return ModelConfig.parse(
        {
            "width": require_setting("d_model"),
            "feed_forward_width": require_setting("encoder_ffn_dim"),
            "heads": require_setting("encoder_attention_heads"),
            "encoder_layers": require_setting("encoder_layers"),
            "decoder_layers": require_setting("decoder_layers"),
            "dropout": hf_config.get("dropout", 0.1),
            "attention_dropout": hf_config.get("attention_dropout", 0.0),
            "norm_place": "post",
            "activation": checkpoint.map_activation(hf_config.get("activation_function", "gelu")),
            "output_bias": True,
            "scale_embeddings": hf_config.get("scale_embedding", False),
            "share_embeddings": is_shared,
            "tie_output": hf_config.get("tie_word_embeddings", True),
            "positions": "sinusoidal_halves",
            "max_positions": hf_config.get("max_position_embeddings", 1024),
            "vocabulary": {
                "source_size": vocabulary_size if is_shared else max(vocabulary_size, pad_id + 1),
                "target_size": vocabulary_size
                if is_shared
                else hf_config.get("decoder_vocab_size") or vocabulary_size,
                "pad_id": pad_id,
                "start_id": require_setting("decoder_start_token_id"),
                "end_id": hf_config.get("eos_token_id", 0),
                "never_generated": [pad_id],
            },
        }
    )


def _convert_weights(tensors: Tensors, config: ModelConfig, origin: str) -> Weights:
    source_name = "model.encoder.embed_tokens.weight"
    target_name = "model.decoder.embed_tokens.weight"
    tied_names = (
        ["model.shared.weight", source_name, target_name] if config.share_embeddings else [target_name]
    )
    if config.tie_output:
        if "lm_head.weight" in tensors and any(name in tensors for name in tied_names):
            tensors.pop("lm_head.weight")  # Old conversions left random values here, which no loader reads.
        tied_names.append("lm_head.weight")
    weights = {"embeddings.target": tensors.pop_tied(*tied_names)}
    if not config.share_embeddings:
        weights["embeddings.source"] = tensors.pop(source_name)
    if not config.tie_output:
        weights["embeddings.output"] = tensors.pop("lm_head.weight")
    zero_bias = np.zeros(config.vocabulary.target_size, np.float32)
    weights["embeddings.output_bias"] = (
        tensors.pop("final_logits_bias").ravel() if "final_logits_bias" in tensors else zero_bias
    )
    for stack, layer_count, name_map in (
        ("encoder", config.encoder_layers, _LAYER_NAMES),
        ("decoder", config.decoder_layers, _LAYER_NAMES | _CROSS_ATTENTION_NAMES),
    ):
        if (table_name := f"model.{stack}.embed_positions.weight") in tensors:
            table = tensors.pop(table_name)
            expected = compute_sinusoid_table(config)
            # The tolerance allows for bfloat16 rounding.
            if table.shape != expected.shape or not np.allclose(table, expected, atol=4e-3):
                raise UserError(f"{origin}: {table_name} is not Marian's sinusoidal position table")
        for index in range(layer_count):
            for name, hf_names in name_map.items():
                for hf_suffix in ("weight", "bias"):
                    suffix = "gain" if hf_suffix == "weight" and name.endswith("norm") else hf_suffix
                    weights[f"{stack}.layers.{index}.{name}.{suffix}"] = tensors.pop_concatenated(
                        *(f"model.{stack}.layers.{index}.{hf_name}.{hf_suffix}" for hf_name in hf_names)
                    )
    return weights
