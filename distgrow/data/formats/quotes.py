"""Tell quotes that enclose a value from those that are part of one, as in the title `"Weird Al`.

A CSV parser takes such a stray quote to open a value, and that value swallows the lines up to the next quote.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgrow.data.formats import lines

_SAMPLED_LINES = 50  # of a value that may be swallowed rows


@dataclass(frozen=True)
class Records:
    """A block as valid CSV without blank lines."""

    text: pa.Array  # an element for each line of the block, which is empty unless a record starts there
    rest: bytes  # lines that wait for the next block, since their quote may close there

    @property
    def count(self) -> int:
        return int(np.count_nonzero(pc.binary_length(self.text).to_numpy()))

    def joined(self) -> pa.Buffer:
        whole = pa.LargeListArray.from_arrays([0, len(self.text)], self.text)
        return pc.binary_join(whole, pa.scalar("", self.text.type))[0].as_buffer()


def has_quotes(separator: str) -> bool:
    """Files that are separated by `::` and the like quote nothing."""
    return len(separator.encode()) == 1


class Grammar:
    """Of a file with this separator and width. The `key_places` hold values of one kind, such as times."""

    def __init__(self, separator: str, width: int, key_places: Sequence[int]) -> None:
        self._separator = separator
        self._width = width
        self._key_places = key_places
        sep = "".join(f"\\x{byte:02x}" for byte in separator.encode())
        pad = "" if separator == " " else " *"
        plain = rf'{pad}(?:[^{sep}" \n][^{sep}\n]*)?'
        field = rf'(?:"(?:[^"\n]|"")*"|{plain})'
        self._valid_line = rf"^{field}(?:{sep}{field})*\n$"
        quoted = rf'{pad}"((?:[^"]++|"")*+)'
        self._field = re.compile(rf'{quoted}"{pad}(?=[{sep}\n])|([^{sep}\n]*)'.encode())
        self._open = re.compile(rf"{quoted}\Z".encode())

    def records(self, block: bytes, last: bool) -> Records:
        text, offsets = lines.split(block)
        changed = dict.fromkeys(np.flatnonzero(self._blank(text)).tolist(), b"")
        end = len(text)
        next_line = 0
        for number in self._suspect(text):
            if number < next_line:
                continue
            start = int(offsets[number])
            values, stop, is_open = self._values(block, start, len(block))
            if is_open and not last and len(block) - start < lines.LONGEST_LINE:
                end = number
                break
            if len(values) != self._width or self._are_rows(block[start:stop], values):
                values, stop, _ = self._values(block, start, int(offsets[number + 1]))
            next_line = number + block.count(b"\n", start, stop)
            changed[number] = self._separator.encode().join(b'"%b"' % value for value in values) + b"\n"
            changed |= dict.fromkeys(range(number + 1, next_line), b"")
        mask = np.zeros(len(text), bool)
        mask[list(changed)] = True
        replacements = pa.array([changed[number] for number in sorted(changed)], text.type)
        return Records(pc.replace_with_mask(text, mask, replacements)[:end], block[offsets[end] :])

    def _blank(self, text: pa.Array) -> np.ndarray:
        """A row of empty fields is still a row."""
        empty = pc.equal(pc.utf8_ltrim(text, self._separator + " \t\n"), "")
        is_row = pc.equal(pc.count_substring(text, self._separator), self._width - 1 or -1)
        return pc.and_not(empty, is_row).to_numpy(zero_copy_only=False)

    def _suspect(self, text: pa.Array) -> list[int]:
        """The lines that are no valid CSV by themselves."""
        if not has_quotes(self._separator):
            return []
        quoted = pc.indices_nonzero(pc.match_substring(text, '"'))
        valid = pc.match_substring_regex(text.take(quoted), self._valid_line)
        return list(quoted.filter(pc.invert(valid)).to_pylist())

    def _values(self, block: bytes, start: int, end: int) -> tuple[list[bytes], int, bool]:
        """A record's values with quotes doubled, where it stops, and whether a quote is open at `end`."""
        values = []
        is_open = False
        while True:
            match = self._field.match(block, start, end)
            assert match is not None
            enclosed, literal = match.groups()
            if enclosed is None:
                is_open = is_open or self._open.match(block, start, end) is not None
            values.append(literal.replace(b'"', b'""') if enclosed is None else enclosed)
            start = match.end() + 1
            if block[start - 1] == ord("\n"):
                return values, start, is_open

    def _are_rows(self, record: bytes, values: list[bytes]) -> bool:
        """Whether a record's lines are rows by themselves, which two stray quotes have joined."""
        sampled = [line + b"\n" for line in record.split(b"\n", _SAMPLED_LINES)[:-1] if line.strip()]
        first, *later = (self._values(line, 0, len(line))[0] for line in sampled)
        if len(first) < self._width:
            return False
        usual = self._shape(first if len(first) == self._width else values)
        alike = sum(len(row) == self._width and self._shape(row) == usual for row in later)
        return 2 * alike > len(later)

    def _shape(self, values: list[bytes]) -> list[tuple[bool, bool]]:
        """What tells a row from prose: whether each key has a digit, and a space."""
        return [(bool(re.search(rb"\d", values[at])), b" " in values[at]) for at in self._key_places]
