"""A text file as blocks of whole lines, in UTF-8 and with `\\n`, however it was saved."""

import io
import json
from collections.abc import Generator

import numpy as np
import pyarrow as pa

from distgrow.data.sources import Source
from distgrow.errors import UserError

LONGEST_LINE = 8 << 20  # characters
FIRST_BLOCK = 1 << 20
BLOCK = 32 << 20


def blocks(source: Source) -> Generator[bytes, None, None]:
    """A byte that is no UTF-8 becomes text such as `\\udce9`, which only an id refuses."""
    with io.BufferedReader(source.unpacked()) as stream:
        encoding = json.detect_encoding(stream.peek(4))  # by the byte-order mark
        text = io.TextIOWrapper(stream, encoding, errors="surrogateescape")
        size = FIRST_BLOCK
        while block := text.read(size):
            rest = text.readline(LONGEST_LINE)
            if len(rest) == LONGEST_LINE:
                raise UserError(f"A line of {source.name} is longer than {LONGEST_LINE >> 20} MiB.")
            block = (block + rest).replace("\ufeff", "")  # joined files each bring their mark
            if not block.endswith("\n"):
                block += "\n"
            yield block.encode(errors="backslashreplace")
            size = BLOCK


def count(block: bytes) -> int:
    return int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))


def split(block: bytes) -> tuple[pa.Array, np.ndarray]:
    """A view of a block's lines, each with its line break, and their offsets."""
    ends = np.flatnonzero(np.frombuffer(block, np.uint8) == ord("\n")) + 1
    offsets = np.append(0, ends)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(block)]
    return pa.Array.from_buffers(pa.large_string(), len(ends), buffers), offsets
