"""A text file as blocks of whole lines, in UTF-8 and with `\\n`, however it was saved."""

import codecs
import json
from collections.abc import Generator

import numpy as np
import pyarrow as pa

from distgrow.data.sources import Source
from distgrow.errors import UserError

LONGEST_LINE = 8 << 20  # bytes
FIRST_BLOCK = 1 << 20
BLOCK = 16 << 20  # the allocator reuses blocks of this size, and fresh pages cost more than parsing them


def blocks(source: Source) -> Generator[bytes, None, None]:
    encoding = _encoding(source)
    with source.unpacked() as packed:
        stream = pa.transcoding_input_stream(packed, encoding, "utf-8")
        rest = b""
        size = FIRST_BLOCK
        while more := stream.read(size):
            end = 1 + more.rfind(b"\n") or 1 + more.rfind(b"\r", 0, -1)
            if end:
                yield _normalised(b"".join([rest, memoryview(more)[:end]]))
                rest = b""
            rest += more[end:]
            if len(rest) > LONGEST_LINE:
                raise UserError(f"A line of {source.name} is longer than {LONGEST_LINE >> 20} MiB.")
            size = BLOCK
        if rest:
            yield _normalised(rest + b"\n")


def _encoding(source: Source) -> str:
    with source.unpacked() as stream:
        return json.detect_encoding(stream.read(4)).removesuffix("-sig")  # by the byte-order mark


def _normalised(block: bytes) -> bytes:
    """A byte that is no UTF-8 becomes text such as `\\udce9`, which only an id refuses."""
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
    return int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))


def split(block: bytes) -> tuple[pa.Array, np.ndarray]:
    """A view of a block's lines, each with its line break, and their offsets."""
    ends = np.flatnonzero(np.frombuffer(block, np.uint8) == ord("\n")) + 1
    offsets = np.append(0, ends)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(block)]
    return pa.Array.from_buffers(pa.large_string(), len(ends), buffers), offsets
