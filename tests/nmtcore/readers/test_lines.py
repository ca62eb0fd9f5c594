"""Line decoding: encodings, line terminators, compression and the alignment of two files."""

import gzip
import io
import lzma

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nmtcore.errors import UserError
from nmtcore.readers.lines import MAX_LINE_BYTES, decode_line_blocks, decode_lines, read_lines
from nmtcore.readers.pairs import read_two_files

LINE_STRATEGY = st.text(st.characters(codec="utf-8", exclude_characters="\n\0\ufeff")).map(
    lambda text: text.rstrip("\r")
)


def read_aligned(source, target):
    return list(read_two_files(source, target))


def write_file(path, content):
    path.write_bytes(content)
    return path


@pytest.mark.parametrize("character", ["\r", "\u2028", "\u2029", "\x85", "\v", "\f", "\t"])
def test_only_a_line_feed_ends_a_line(tmp_path, character):
    source = write_file(tmp_path / "s", f"a{character}b\nc\n".encode())
    target = write_file(tmp_path / "t", f"x\ny{character}z\n".encode())
    assert read_aligned(source, target) == [(f"a{character}b", "x"), ("c", f"y{character}z")]


@given(
    lines=st.lists(LINE_STRATEGY, min_size=1),
    terminator=st.sampled_from(["\n", "\r\n"]),
    has_bom=st.booleans(),
    is_gzipped=st.booleans(),
)
def test_lines_round_trip_for_any_terminator_bom_and_compression(
    tmp_path_factory, lines, terminator, has_bom, is_gzipped
):
    content = "".join(line + terminator for line in lines).encode("utf-8-sig" if has_bom else "utf-8")
    path = tmp_path_factory.getbasetemp() / ("lines.gz" if is_gzipped else "lines.txt")
    assert list(read_lines(write_file(path, gzip.compress(content) if is_gzipped else content))) == lines


class ChunkedStream:
    """Returns one chunk from each `read1`, as a pipe does."""

    def __init__(self, chunks):
        self.chunks = list(chunks)

    def read1(self, size):
        return self.chunks.pop(0) if self.chunks else b""


@given(
    lines=st.lists(LINE_STRATEGY, min_size=1),
    encoding=st.sampled_from(["utf-8", "utf-16-le", "utf-16-be"]),
    chunk_size=st.integers(1, 9),
)
def test_bom_selects_encoding_for_any_chunk_size(lines, encoding, chunk_size):
    content = io.BytesIO(("\ufeff" + "".join(f"{line}\r\n" for line in lines)).encode(encoding))
    stream = ChunkedStream(iter(lambda: content.read(chunk_size), b""))
    assert list(decode_lines(stream, "stdin")) == lines


@pytest.mark.parametrize("first_line", ["", "a", "a\rb", "A longer line."])
def test_a_complete_line_is_yielded_before_the_next_read(first_line):
    stream = ChunkedStream([f"{first_line}\n".encode(), b"two\nthree\nfo", b"ur"])
    blocks = decode_line_blocks(stream, "stdin")
    assert (next(blocks), len(stream.chunks)) == ([first_line], 2)
    assert list(blocks) == [["two", "three"], ["four"]]


def test_line_count_mismatch_reports_both_files(tmp_path):
    with pytest.raises(UserError, match=r"s\.en has 3 lines but .*t\.de has 2"):
        read_aligned(write_file(tmp_path / "s.en", b"a\nb\nc"), write_file(tmp_path / "t.de", b"x\ny\n"))


def test_trailing_blank_lines_are_ignored(tmp_path):
    assert read_aligned(write_file(tmp_path / "s", b"a\n\n \n"), write_file(tmp_path / "t", b"x")) == [
        ("a", "x")
    ]


def test_extra_interior_blank_line_is_rejected(tmp_path):
    with pytest.raises(UserError, match="has 3 lines"):
        read_aligned(write_file(tmp_path / "s", b"a\n\nb\n"), write_file(tmp_path / "t", b"x\ny\n"))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("latin.txt", "fine\nGrüße\n".encode("latin-1"), r"latin\.txt, line 2: not UTF-8"),
        ("utf-16-no-bom.txt", "text\n".encode("utf-16-le"), "line 1: holds a NUL"),
        ("truncated-utf-16.txt", "a\nb\nc".encode("utf-16")[:-1], "line 3: not UTF-16"),
        ("long.txt", b"a\n" + b"b" * (MAX_LINE_BYTES + 1), "line 2: longer than"),
        ("truncated.gz", gzip.compress(b"line\n" * 100)[:-10], "not a valid .gz file"),
        ("truncated.xz", lzma.compress(b"line\n" * 100)[:-10], "not a valid .xz file"),
        ("plain.bz2", b"line\n", "not a valid .bz2 file"),
        ("plain.zip", b"line\n", "not a valid .zip file"),
        ("late.txt", b"line\n" * 100_000 + b"\xff", "line 100001: not UTF-8"),
        ("bom.txt", b"\xef\xbb\xbfa\nb\n\xff\n", "line 3: not UTF-8"),
        ("plain.gz", b"line\n", "not a valid .gz file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_files_are_rejected(tmp_path, name, content, cause):
    with pytest.raises(UserError, match=cause):
        list(read_lines(write_file(tmp_path / name, content)))


def test_carriage_return_ends_lines_in_file_without_line_feed(tmp_path):
    (tmp_path / "mac.txt").write_bytes(b"one\rtwo\r\rthree\r")
    assert list(read_lines(tmp_path / "mac.txt")) == ["one", "two", "", "three"]
