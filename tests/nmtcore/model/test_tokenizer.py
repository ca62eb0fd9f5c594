"""Training, encoding and decoding with the SentencePiece tokenizer."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxnmt.data.demo_grammar import generate_demo_splits
from nmtcore.errors import UserError
from nmtcore.model.tokenizer import replace_line_breaks
from nmtcore.model.tokenizer_training import train_tokenizer


@pytest.fixture(scope="module")
def tokenizer():
    return train_tokenizer([text for pair in generate_demo_splits()["valid"] for text in pair], pieces=400)


@pytest.mark.parametrize(
    "text", ["I 💙 dogs", "10² is not 102", "می\u200cخواهم a dog", "ﬁ ½ Ａ", "<s> </s> <pad> <unk>"]
)
def test_unseen_characters_round_trip(tokenizer, text):
    (ids,) = tokenizer.encode_source([text])
    assert tokenizer.decode(ids) == text
    assert ids.index(tokenizer.vocabulary.end_id) == len(ids) - 1
    assert not set(ids) & set(tokenizer.vocabulary.never_generated)


@given(text=st.text(st.characters(codec="utf-8", exclude_characters="▁")))
def test_any_text_round_trips_except_for_whitespace(tokenizer, text):
    words = [word for word in replace_line_breaks(text).split(" ") if word]
    assert tokenizer.decode(tokenizer.encode_target([text])[0]) == " ".join(words)


def test_source_whitespace_is_normalized(tokenizer):
    assert tokenizer.encode_source([" The\xa0dog\tsees  me. "]) == tokenizer.encode_source(
        ["The dog sees me."]
    )


def test_decoded_text_is_always_one_line(tokenizer):
    assert len(tokenizer.decode(range(tokenizer.vocabulary.target_size)).splitlines()) == 1


def test_vocabulary_smaller_than_alphabet_is_rejected():
    with pytest.raises(UserError, match="tokenizer.pieces=300 is too few"):
        train_tokenizer([chr(0x4E00 + index) * 3 for index in range(500)], pieces=300)
