"""A text file as blocks of whole lines, in UTF-8 and with `\\n`, however it was saved."""

import codecs
import json
from collections.abc import Generator

import numpy as np
import pyarrow as pa

from distgrow.data.sources import Source
from distgrow.errors import UserError

MAX_LINE_BYTES = 8 << 20  # bytes
FIRST_BLOCK_BYTES = 1 << 20
BLOCK_BYTES = (
    16 << 20
)  # the allocator reuses blocks of this size, and fresh pages cost more than parsing them


def blocks(source: Source) -> Generator[bytes, None, None]:
    """Each block ends in a line break. The first is small, since it is often all that is needed."""
    encoding = _encoding(source)
    with source.open_decompressed() as raw:
        stream = pa.transcoding_input_stream(raw, encoding, "utf-8")
        rest = b""
        size = FIRST_BLOCK_BYTES
        while more := stream.read(size):
            end = _end_of_last_line(more)
            if end:
                yield _normalised(b"".join([rest, memoryview(more)[:end]]))
                rest = b""
            rest += more[end:]
            if len(rest) > MAX_LINE_BYTES:
                raise UserError(f"A line of {source.name} is longer than {MAX_LINE_BYTES >> 20} MiB.")
            size = BLOCK_BYTES
        if rest:
            yield _normalised(rest + b"\n")


def _end_of_last_line(text: bytes) -> int:
    """The offset after the last line break, or 0."""
    last_break = text.rfind(b"\n")
    if last_break < 0:
        last_break = text.rfind(b"\r", 0, -1)  # one at the very end may be half of `\r\n`
    return last_break + 1


def _encoding(source: Source) -> str:
    with source.open_decompressed() as stream:
        return json.detect_encoding(stream.read(4)).removesuffix("-sig")  # by the byte-order mark


def _normalised(block: bytes) -> bytes:
    """With `\\n` for every line break, and as valid UTF-8.

    A byte that is no UTF-8 becomes text such as `\\udce9`, which only an id refuses.
    """
    if b"\r" in block:
        codes = np.frombuffer(block, np.uint8)
        returns = np.flatnonzero(codes == ord("\r"))
        if (codes.take(returns + 1, mode="clip") == ord("\n")).all():
            block = block.replace(b"\r", b"")  # several times faster than replacing two bytes
        else:
            block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if block.isascii():
        return block
    block = block.replace(codecs.BOM_UTF8, b"")  # files that were joined each bring their own
    try:
        pa.array([block], pa.large_binary()).cast(pa.large_string())
    except pa.ArrowInvalid:
        return block.decode(errors="surrogateescape").encode(errors="backslashreplace")
    return block


def count(block: bytes) -> int:
    """The number of lines."""
    return int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))


def split(block: bytes) -> tuple[pa.Array, np.ndarray]:
    """A view of a block's lines, each with its line break, and their offsets."""
    ends = np.flatnonzero(np.frombuffer(block, np.uint8) == ord("\n")) + 1
    offsets = np.append(0, ends)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(block)]
    return pa.Array.from_buffers(pa.large_string(), len(ends), buffers), offsets
