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
    """A block as valid CSV without blank lines. A record is a row, which may span several lines."""

    text: pa.Array  # an element for each line of the block
    is_start: np.ndarray  # for each line: whether a record starts there
    rest: bytes  # lines that wait for the next block, since their quote may close there

    def joined(self) -> pa.Buffer:
        """The text in one piece, for the parser."""
        whole = pa.LargeListArray.from_arrays([0, len(self.text)], self.text)
        return pc.binary_join(whole, pa.scalar("", self.text.type))[0].as_buffer()


def has_quotes(separator: str) -> bool:
    """Files that are separated by `::` and the like quote nothing."""
    return len(separator.encode()) == 1


class Grammar:
    """The CSV syntax of a file with this separator and width, which can repair its stray quotes.

    The columns at `key_indices` hold values of one kind, such as times, and so help to tell rows from prose.
    """

    def __init__(self, separator: str, width: int, key_indices: Sequence[int]) -> None:
        self._separator = separator
        self._width = width
        self._key_indices = key_indices
        sep = "".join(f"\\x{byte:02x}" for byte in separator.encode())
        pad = "" if separator == " " else " *"
        # For Arrow, which checks all lines at once.
        unquoted = rf'{pad}(?:[^{sep}" \n][^{sep}\n]*)?'
        field = rf'(?:"(?:[^"]|"")*"|{unquoted})'
        self._valid_record = rf"^{field}(?:{sep}{field})*\n$"
        # For Python, which takes the invalid ones apart.
        opened = rf'{pad}"((?:[^"]++|"")*+)'
        self._field = re.compile(rf'{opened}"{pad}(?=[{sep}\n])|([^{sep}\n]*)'.encode())
        self._unclosed = re.compile(rf"{opened}\Z".encode())

    def records(self, block: bytes, last: bool) -> Records:
        """Repair a block of whole lines. `last` says that no block follows."""
        text, offsets = lines.split(block)
        separators = pc.count_substring(text, self._separator).to_numpy()
        is_blank = self._is_blank(text, separators)
        is_start = ~is_blank
        suspects = self._invalid(text)
        valid_stops = self._valid_multiline_records(text, offsets, suspects, separators)

        replacements = {}  # by line
        end = len(text)
        next_line = 0
        for line in suspects.tolist():
            if line < next_line:
                continue
            if line in valid_stops:
                next_line = valid_stops[line]
            else:
                record, stop = self._repaired(block, int(offsets[line]), int(offsets[line + 1]), last)
                if record is None:
                    end = line
                    break
                next_line = line + block.count(b"\n", offsets[line], stop)
                replacements[line] = record
                replacements |= dict.fromkeys(range(line + 1, next_line), b"")
            is_start[line + 1 : next_line] = False
            is_blank[line + 1 : next_line] = False
        replacements |= dict.fromkeys(np.flatnonzero(is_blank).tolist(), b"")

        is_replaced = np.zeros(len(text), bool)
        is_replaced[list(replacements)] = True
        new_lines = pa.array([replacements[line] for line in sorted(replacements)], text.type)
        text = pc.replace_with_mask(text, is_replaced, new_lines)
        return Records(text[:end], is_start[:end], rest=block[offsets[end] :])

    def _is_blank(self, text: pa.Array, separators: np.ndarray) -> np.ndarray:
        """Which lines have only separators and spaces. A row of several empty fields is still a row."""
        is_empty = pc.equal(pc.utf8_ltrim(text, self._separator + " \t\n"), "").to_numpy(zero_copy_only=False)
        if self._width == 1:
            return is_empty
        return is_empty & (separators != self._width - 1)

    def _invalid(self, records: pa.Array) -> np.ndarray:
        """The indices of the records that are no valid CSV by themselves."""
        if not has_quotes(self._separator):
            return np.empty(0, np.int64)
        quoted = pc.indices_nonzero(pc.match_substring_regex(records, '"'))
        valid = pc.match_substring_regex(records.take(quoted), self._valid_record)
        return quoted.filter(pc.invert(valid)).to_numpy().astype(np.int64)

    def _valid_multiline_records(
        self, text: pa.Array, offsets: np.ndarray, suspects: np.ndarray, separators: np.ndarray
    ) -> dict[int, int]:
        """The line after each valid record of several lines, by its first. These need no closer look."""
        if not len(suspects):
            return {}
        # Such a record runs from one line with an odd number of quotes to the next.
        odd_lines = np.flatnonzero(pc.count_substring(text, '"').to_numpy() % 2)
        opening = np.flatnonzero(np.isin(odd_lines[:-1], suspects))
        opening = opening[np.diff(opening, prepend=-2) > 1]  # a line that closes one record opens no other
        if not len(opening):
            return {}
        first = odd_lines[opening]
        stop = odd_lines[opening + 1] + 1
        spans = np.stack([first, stop], 1)

        # A view of the block, whose elements are the records and the gaps between them in turn.
        buffers = [None, pa.py_buffer(offsets[spans.ravel()]), text.buffers()[2]]
        records = pa.Array.from_buffers(text.type, spans.size - 1, buffers)[::2]
        is_wide = separators >= self._width - 1  # enough to be a row by itself
        wide_before = offsets_of(is_wide)
        has_later_wide_line = wide_before[stop] > wide_before[first + 1]
        is_valid = ~(is_wide[first] & has_later_wide_line)
        is_valid[self._invalid(records)] = False
        return dict(spans[is_valid].tolist())

    def _repaired(self, block: bytes, start: int, line_end: int, last: bool) -> tuple[bytes | None, int]:
        """The record that starts here as valid CSV, and its stop. None if that depends on the next block."""
        values, stop, is_open = self._values(block, start, len(block))
        if is_open and not last and len(block) - start < lines.MAX_LINE_BYTES:
            return None, start
        if len(values) != self._width or self._are_rows(block[start:stop], values):
            values, stop, _ = self._values(block, start, line_end)
        record = self._separator.encode().join(b'"%b"' % value for value in values)
        return record + b"\n", stop

    def _values(self, block: bytes, start: int, end: int) -> tuple[list[bytes], int, bool]:
        """A record's values with quotes doubled, where it stops, and whether a quote is open at `end`."""
        values = []
        is_open = False
        while True:
            match = self._field.match(block, start, end)
            assert match is not None
            enclosed, literal = match.groups()
            if enclosed is not None:
                values.append(enclosed)
            else:
                is_open = is_open or self._unclosed.match(block, start, end) is not None
                values.append(literal.replace(b'"', b'""'))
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
        alike = [row for row in later if len(row) == self._width and self._shape(row) == usual]
        return len(alike) > len(later) / 2

    def _shape(self, values: list[bytes]) -> list[tuple[bool, bool]]:
        """What tells a row from prose: whether each key has a digit, and a space."""
        keys = [values[index] for index in self._key_indices]
        return [(bool(re.search(rb"\d", key)), b" " in key) for key in keys]
