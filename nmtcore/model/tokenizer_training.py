"""Training a SentencePiece tokenizer for a new model."""

import io
from collections.abc import Iterable, Sequence

import sentencepiece

from nmtcore.errors import UserError
from nmtcore.model.tokenizer import (
    BOS_ID,
    EOS_ID,
    PAD_ID,
    SENTENCEPIECE_FILE,
    UNK_ID,
    Tokenizer,
    TokenizerSpec,
    replace_line_breaks,
)


def train_tokenizer(texts: Iterable[str], pieces: int, tag_languages: Sequence[str] = ()) -> Tokenizer:
    """Train a BPE tokenizer with at most `pieces` tokens, byte fallback and no Unicode normalisation.

    Each of `tag_languages` gets a control symbol such as `>>de<<`.
    """
    model_buffer = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=map(replace_line_breaks, texts),
            model_writer=model_buffer,
            model_type="bpe",
            vocab_size=pieces,
            hard_vocab_limit=False,
            byte_fallback=True,
            control_symbols=[f">>{language}<<" for language in tag_languages],
            character_coverage=0.9999,
            normalization_rule_name="identity",
            pad_id=PAD_ID,
            unk_id=UNK_ID,
            bos_id=BOS_ID,
            eos_id=EOS_ID,
            minloglevel=2,
        )
    except RuntimeError as error:
        if "required_chars" in str(error):
            raise UserError(f"tokenizer.pieces={pieces} is too few for this corpus's alphabet") from None
        raise UserError(f"tokenizer training failed; is there one sentence per line? ({error})") from None
    return Tokenizer(TokenizerSpec(), {SENTENCEPIECE_FILE: model_buffer.getvalue()})
