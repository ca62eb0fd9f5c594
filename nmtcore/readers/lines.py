"""Line reading for UTF-8, or UTF-16 with a BOM. Only LF or CRLF ends a line, so files stay aligned."""

import bz2
import contextlib
import gzip
import itertools
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator
from io import BufferedReader
from pathlib import Path
from typing import Any

import webencodings

from nmtcore.errors import UserError

MAX_LINE_BYTES = 1 << 20
BLOCK_BYTES = 1 << 18


def _open_zip(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not name.startswith("__MACOSX") and name[-1] != "/"]
        if len(names) != 1:
            raise UserError(f"{path} holds {len(names)} files; unpack it, and name the ones to read")
        try:
            return archive.open(names[0])
        except RuntimeError as error:  # encryption, or Windows' Deflate64
            raise UserError(f"{path} cannot be decompressed ({error!s:.80}); unpack it first") from None


_OPENERS_BY_SUFFIX: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _open_zip,
}


def get_uncompressed_name(path: Path) -> Path:
    """Return the file name in lower case, without its compression suffix."""
    name = Path(path.name.lower())
    return name.with_suffix("") if name.suffix in _OPENERS_BY_SUFFIX else name


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[BufferedReader]:
    """Open a plain or compressed file for binary reading.

    Use it inside a dedicated generator: an I/O error from the block is reported as damage to `path`.
    """
    open_compressed = _OPENERS_BY_SUFFIX.get(path.suffix.lower())
    try:
        stream = BufferedReader(open_compressed(path), BLOCK_BYTES) if open_compressed else path.open("rb")
        with stream:
            yield stream
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        if getattr(error, "errno", None):
            raise
        raise UserError(f"{path} is not a valid {path.suffix} file: {error}") from None


def decode_line_blocks(stream: Any, name: object, ignore_final_lf: bool = False) -> Iterator[list[str]]:
    """Yield the complete lines of each `read1` as they arrive, so that an open pipe delays none.

    CR ends the lines of a stream that has no LF. With `ignore_final_lf`, an LF that an editor appended to
    such a stream does not count; the last line of each read then waits for the next read.
    """
    decoder = webencodings.IncrementalDecoder("utf-8", "strict")
    line_count = 0
    pending = ""
    is_eof = False

    def create_error(preceding_text: str, problem: str) -> UserError:
        line_number = line_count + preceding_text.count("\n") + 1
        return UserError(f"{name}, line {line_number}: {problem}")

    while not is_eof:
        block = stream.read1(BLOCK_BYTES)
        is_eof = not block
        # The decoder waits for the three bytes of a BOM, and a first line may be shorter.
        is_short_line = decoder.encoding is None and len(block) < 3 and b"\n" in block
        try:
            text = pending + decoder.decode(block, is_eof or is_short_line)
        except UnicodeDecodeError as error:
            raise create_error(
                pending + error.object[: error.start].decode(error.encoding),
                f"not {error.encoding.upper()} ({error.reason}); save it as UTF-8 text",
            ) from None
        if "\0" in text:
            raise create_error(text.partition("\0")[0], "holds a NUL byte; save it as UTF-8 text")
        if len(text.partition("\n")[0].encode()) > MAX_LINE_BYTES:  # Later lines are shorter than a block.
            raise create_error("", f"longer than {MAX_LINE_BYTES:,} bytes; lines must end in LF")
        if is_eof and text:
            text = text.removesuffix("\n").removesuffix("\r")
            text = (text if line_count else text.replace("\r", "\n")) + "\n"
        end = text.rfind("\n", 0, -1 if ignore_final_lf and not is_eof else None) + 1
        pending = text[end:]
        # Concatenated files have a BOM at the start of each.
        text = text[:end].removeprefix("\ufeff")
        if lines := text.replace("\r\n", "\n").replace("\n\ufeff", "\n").split("\n")[:-1]:
            line_count += len(lines)
            yield lines


def decode_lines(stream: Any, name: object, ignore_final_lf: bool = False) -> Iterator[str]:
    return itertools.chain.from_iterable(decode_line_blocks(stream, name, ignore_final_lf))


def read_lines(path: Path) -> Iterator[str]:
    with open_bytes(path) as stream:
        yield from decode_lines(stream, path)


def align_lines(
    sources: Iterator[str], targets: Iterator[str], source_path: Path, target_path: Path
) -> Iterator[tuple[str, str]]:
    """Zip the lines of two files. Raise UserError if one has extra lines that are not blank."""
    pairs = itertools.zip_longest(sources, targets)
    for index, pair in enumerate(pairs):
        if None not in pair:
            yield pair
            continue
        line_counts = [index, index]
        has_extra_text = False
        for extra_pair in itertools.chain([pair], pairs):
            side = 1 if extra_pair[0] is None else 0
            line_counts[side] += 1
            has_extra_text |= bool(extra_pair[side].strip())
        if has_extra_text:  # Trailing blank lines, which editors add, cannot misalign any pair.
            raise UserError(
                f"{source_path} has {line_counts[0]:,} lines but {target_path} has {line_counts[1]:,}; "
                "they must match line for line"
            )
