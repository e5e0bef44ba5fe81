"""Tell quotes that enclose a value from those that are part of one, as in the title `"Weird Al`.

A CSV parser takes such a stray quote to open a value, and that value swallows the lines up to the next quote.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgrow.data.arrays import offsets_of
from distgrow.data.formats import lines

_SAMPLED_LINES = 50  # of a value that may be swallowed rows


@dataclass(frozen=True)
class Records:
    """A block as valid CSV without blank lines."""

    text: pa.Array  # an element for each line of the block
    is_start: np.ndarray  # of a record
    rest: bytes  # lines that wait for the next block, since their quote may close there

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
        field = rf'(?:"(?:[^"]|"")*"|{plain})'
        self._valid = rf"^{field}(?:{sep}{field})*\n$"
        quoted = rf'{pad}"((?:[^"]++|"")*+)'
        self._field = re.compile(rf'{quoted}"{pad}(?=[{sep}\n])|([^{sep}\n]*)'.encode())
        self._open = re.compile(rf"{quoted}\Z".encode())

    def records(self, block: bytes, last: bool) -> Records:
        text, offsets = lines.split(block)
        separators = pc.count_substring(text, self._separator).to_numpy()
        is_blank = self._blank(text, separators)
        is_start = ~is_blank
        suspects = self._invalid(text)
        plain_stop = self._plain_stops(text, offsets, suspects, separators)
        changed = {}
        end = len(text)
        next_line = 0
        for number in suspects.tolist():
            if number < next_line:
                continue
            if number in plain_stop:
                next_line = plain_stop[number]
            else:
                record, stop = self._mended(block, int(offsets[number]), int(offsets[number + 1]), last)
                if record is None:
                    end = number
                    break
                next_line = number + block.count(b"\n", offsets[number], stop)
                changed[number] = record
                changed |= dict.fromkeys(range(number + 1, next_line), b"")
            is_start[number + 1 : next_line] = is_blank[number + 1 : next_line] = False
        changed |= dict.fromkeys(np.flatnonzero(is_blank).tolist(), b"")
        mask = np.zeros(len(text), bool)
        mask[list(changed)] = True
        replacements = pa.array([changed[number] for number in sorted(changed)], text.type)
        return Records(
            pc.replace_with_mask(text, mask, replacements)[:end], is_start[:end], block[offsets[end] :]
        )

    def _blank(self, text: pa.Array, separators: np.ndarray) -> np.ndarray:
        """A row of empty fields is still a row."""
        empty = pc.equal(pc.utf8_ltrim(text, self._separator + " \t\n"), "").to_numpy(zero_copy_only=False)
        return empty & (separators != (self._width - 1 or -1))

    def _invalid(self, records: pa.Array) -> np.ndarray:
        """The places of those that are no valid CSV by themselves."""
        if not has_quotes(self._separator):
            return np.empty(0, np.int64)
        quoted = pc.indices_nonzero(pc.match_substring_regex(records, '"'))
        valid = pc.match_substring_regex(records.take(quoted), self._valid)
        return quoted.filter(pc.invert(valid)).to_numpy().astype(np.int64)

    def _plain_stops(
        self, text: pa.Array, offsets: np.ndarray, suspects: np.ndarray, separators: np.ndarray
    ) -> dict[int, int]:
        """The first line and the stop of valid records of several lines, which need no closer look."""
        odd = np.flatnonzero(pc.count_substring(text, '"').to_numpy() % 2) if len(suspects) else suspects
        opening = np.flatnonzero(np.isin(odd[:-1], suspects))
        opening = opening[np.diff(opening, prepend=-2) > 1]  # a line that closes one record opens no other
        spans = np.stack([odd[opening], odd[opening + 1] + 1], 1)
        if not len(spans):
            return {}
        first, stop = spans.T
        buffers = [None, pa.py_buffer(offsets[spans.ravel()]), text.buffers()[2]]
        records = pa.Array.from_buffers(text.type, spans.size - 1, buffers)[::2]
        wide_before = offsets_of(separators >= self._width - 1)
        is_plain = (separators[first] < self._width - 1) | (wide_before[stop] == wide_before[first + 1])
        is_plain[self._invalid(records)] = False
        return dict(spans[is_plain].tolist())

    def _mended(self, block: bytes, start: int, line_end: int, last: bool) -> tuple[bytes | None, int]:
        """The record that starts here as valid CSV, and its stop. None if that depends on the next block."""
        values, stop, is_open = self._values(block, start, len(block))
        if is_open and not last and len(block) - start < lines.LONGEST_LINE:
            return None, start
        if len(values) != self._width or self._are_rows(block[start:stop], values):
            values, stop, _ = self._values(block, start, line_end)
        return self._separator.encode().join(b'"%b"' % value for value in values) + b"\n", stop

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
