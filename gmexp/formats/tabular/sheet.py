"""A CSV file as a grid of text: its separator and header found, and its empty rows dropped."""

import csv
import re
from collections import Counter, deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cache
from itertools import islice
from typing import NamedTuple

import numpy as np

from gmexp._base.errors import DataError, listing
from gmexp._core.features.grid import Grid
from gmexp.formats.disk import FilePath, read_text, suffix

from .cells import Cells, Matcher, folded, is_number, unescaped

SEPARATORS = "\t;|, "  # a tie goes to the earlier, which is less likely to be part of a cell
UNSPLIT = "\x1f"  # stands for the separator of a file that has one column
PREVIEW = 200  # rows in which the header is sought
WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")


class Header(NamedTuple):
    separator: str
    row: int  # counted from 1, as a spreadsheet does
    cells: list[str]


class Sheet:
    """`columns` holds each heading's cells. `rows` numbers them as a spreadsheet would."""

    def __init__(self, path: FilePath, names: Collection[str], encoding: str, headed: bool) -> None:
        """`names` are headings to expect, which say where the header is and what separates it.

        They are the headings of a file that is not `headed`.
        """
        self.path, self.names, self._text = path, names, _decoded(path, encoding)
        self._previews: dict[tuple[str, int], list[Header]] = {}
        self._splits: dict[str, tuple[Grid, np.ndarray]] = {}
        header = self._header_with(names) if names and headed else self._likeliest_header()
        self.separator = header.separator if len(header.cells) > 1 else UNSPLIT
        if not headed:
            header = self._supplied_header(header)
        elif self.separator == UNSPLIT and self._has_row_names(header):
            self.separator = header.separator
        self.header = header
        grid, extents = self._checked_split()
        self._grid, widths = grid, grid.widths
        # With one column, `""` is how a missing value is told from an empty line.
        kept = widths > 0 if self.separator == UNSPLIT else extents > 0
        mark = empty_row(self.separator, len(header.cells)).encode()
        blank = np.flatnonzero(~kept & (widths > 0)).tolist()
        content = self._text.encode() if blank else b""
        for row in blank:
            kept[row] = content[grid.starts[row] : grid.starts[row + 1]].rstrip(b"\n") == mark
        kept[: header.row] = False
        self._kept = rows = np.flatnonzero(kept).astype(np.int64, copy=False)
        self.rows = rows + 1
        headings = [unescaped(cell) for cell in header.cells]
        if headed and (kept & (extents > len(headings))).any() and self._has_row_names(header):
            headings.insert(0, "")
        self._check_widths(headings, widths, extents, kept)
        # A column without a heading holds row names, or is a margin.
        self._named = [k for k, heading in enumerate(headings) if heading.strip()]
        self.columns = [(headings[k], Cells(grid, k, rows)) for k in self._named]

    def texts(self, row: int) -> list[str]:
        """The cells of the `row`th row of data, one for each of `columns`."""
        return self._grid.texts(self._named, self._kept[row])

    def may_repeat_header(self) -> bool:
        """False if the first letters of its cells tell each row from the header, in any case."""
        rows = self._kept
        for k, (heading, _) in zip(self._named, self.columns, strict=True):
            if not len(rows := self._grid.starting(k, rows, heading.strip().lower().encode()[0])):
                return False
        return True

    def rows_above(self) -> list[Header]:
        """The rows that were skipped as titles."""
        return self._preview(self.separator, max(0, self.header.row - 1))

    def _supplied_header(self, likeliest: Header) -> Header:
        """Headings for a file that has none, placed above its first row of full width."""
        rows = [
            row for row in self._preview(self.separator) if len(row.cells) >= _extent(likeliest)
        ]
        width = max(map(_extent, [likeliest, *rows]))
        headings = list(self.names) or list(map(str, range(width)))
        if not width <= len(headings) <= len(likeliest.cells):
            raise DataError(
                f"{self.path} has {width} columns and no header, and the model has "
                f"{len(headings)}: {listing(headings)}; add a header to say which is which"
            )
        return Header(self.separator, min(row.row for row in [likeliest, *rows]) - 1, headings)

    def _records(self, separator: str) -> Iterator[list[str]]:
        reader = csv.reader(_lines(self._text), delimiter=separator, skipinitialspace=True)
        start = 1
        try:
            for record in reader:
                yield record
                start = reader.line_num + 1
        except csv.Error as error:
            raise DataError(f"{self.path}, line {start}: {error}; is a quote left open?") from None

    def _preview(self, separator: str, depth: int = PREVIEW) -> list[Header]:
        """The non-blank rows among the first `depth`."""
        if (separator, depth) in self._previews:
            return self._previews[separator, depth]
        found = self._previews[separator, depth] = []
        with suppress(DataError):  # under the wrong separator, a quote may seem to be left open
            for row, cells in enumerate(islice(self._records(separator), depth), 1):
                if any(map(str.strip, cells)):
                    found.append(Header(separator, row, cells))
        return found

    def _header_with(self, names: Collection[str]) -> Header:
        matcher = Matcher(names)
        named = cache(lambda cell: matcher.candidates(unescaped(cell))[1])

        def score(header: Header) -> tuple[int, bool]:
            found = set(map(named, header.cells)) - {()}
            if header.separator == " " and len(found) < max(2, len(header.cells) / 2):
                return 0, False  # a title that mentions a variable
            return len(found), len(header.cells) > 1 and header.separator != " "

        for depth in 2, PREVIEW:  # two are enough, if the first has every name and the second none
            rows = [row for separator in SEPARATORS for row in self._preview(separator, depth)]
            rows.sort(key=lambda header: header.row)
            best = next((header for header in rows if score(header) == (len(names), True)), None)
            if best and {score(h)[0] for h in rows if h.row == best.row + 1} == {0}:
                break
        best = best or max(rows, key=score, default=None)
        if best is None or not score(best)[0]:
            raise DataError(
                f"{self.path}: no header names any of {listing(names)}; "
                f"its columns seem to be {listing(self._likeliest_header().cells)} "
                "(if it has no header, add one or give read_data header=False)"
            )
        while True:  # a title may list the variables too
            below = min((h.row for h in rows if h.row > best.row), default=0)
            rival = max((h for h in rows if h.row == below), key=score, default=None)
            if rival is None or not score(rival)[0] or not self._is_title(best, rival):
                break
            best = rival
        if len(best.cells) == 1:  # every separator reads it alike, but row names may follow
            alike = (h for h in rows if h.row == best.row and h.cells == best.cells)
            return next(filter(self._has_row_names, alike), best)
        return best

    def _is_title(self, upper: Header, lower: Header) -> bool:
        """Whether `upper` is a remark, or the wrong shape to be the header of `lower`."""
        if upper.cells[0].startswith("# ") and _extent(upper) == _extent(lower):
            return folded("".join(upper.cells)[2:]) == folded("".join(lower.cells))
        narrow = _extent(upper) < _extent(lower) and not self._has_row_names(upper)
        return narrow or _extent(upper) > len(lower.cells)

    def _likeliest_header(self) -> Header:
        """The first full-width row, under the separator that gives most rows the same width."""
        best, most = None, 0.5
        for separator in filter(self._text.__contains__, SEPARATORS):
            if best is None and separator != " " and (first := self._plain_header(separator)):
                return first
            if not (rows := self._preview(separator)):
                continue
            width, count = Counter(len(row.cells) for row in reversed(rows)).most_common(1)[0]
            if width == 1 or (separator == " " and best is not None):
                continue
            full = max(_filled(row) for row in rows if len(row.cells) == width)
            titled = (row for row in rows if full == 1 or any(map(str.strip, row.cells[1:])))
            header, *rest = [row for row in titled if _filled(row) >= full - 1] or rows[:1]
            if len(rest) > 1 and _extent(header) != _extent(rest[0]) == full:
                words = [not any(map(is_number, row.cells)) for row in rest[:2]]
                if words == [True, False]:  # a title, names, and then numbers
                    header = rest[0]
            # A name above numbers with decimal commas is one column, and not a title.
            split_numbers = header is not rows[0] and all(map(is_number, header.cells))
            if best is None and self._has_row_names(rows[0]):
                return rows[0]
            plausible = separator != " " and not split_numbers
            # A stray quote suggests a split inside a quoted cell, which settles a tie.
            share = count / len(rows) - 1e-6 * any(cell.count('"') % 2 for cell in header.cells)
            if share > most and plausible:
                best, most = header, share
        if best is None and not (rows := self._preview(UNSPLIT)):
            raise DataError(f"{self.path}: the file is empty")
        if best is None:  # too ragged to tell, so the first row decides
            firsts = (row for sep in SEPARATORS[:-1] for row in self._preview(sep)[:1])
            return max(firsts, key=lambda header: len(header.cells), default=rows[0])
        return best

    def _plain_header(self, separator: str) -> Header | None:
        """The first row, if it is full and those below have its width, so no other is likelier."""
        header = next(iter(self._preview(separator, 1)), None)
        if not header or not 1 < _filled(header) == len(header.cells):
            return None
        grid, extents = self._split(separator)
        alike = (grid.widths[:PREVIEW] == len(header.cells)) | (extents[:PREVIEW] == 0)
        plain = grid.longest <= csv.field_size_limit() and '"' not in "".join(header.cells)
        return header if plain and alike.all() else None

    def _has_row_names(self, header: Header) -> bool:
        """R's `write.table` starts each row with a name, quoted or counted, that has no heading."""
        rows = [row.cells for row in self._preview(header.separator) if row.row > header.row]
        if not rows or any(len(cells) != len(header.cells) + 1 for cells in rows):
            return False
        names = [cells[0] for cells in rows]
        quoted = f'\n"{names[0]}"{header.separator}' in self._text
        counted = len(header.cells) > 1 and names == [str(k + 1) for k in range(len(names))]
        return len(set(names)) == len(names) and (quoted or counted)

    def _split(self, separator: str) -> tuple[Grid, np.ndarray]:
        """The whole file's cells, and its rows' extents."""
        if separator not in self._splits:
            grid = Grid(self._text, ord(separator))
            self._splits = {separator: (grid, grid.extents())}
        return self._splits[separator]

    def _checked_split(self) -> tuple[Grid, np.ndarray]:
        grid, extents = self._split(self.separator)
        if grid.longest > csv.field_size_limit():
            deque(self._records(self.separator), 0)  # which refuses the cell, and names its line
        if grid.unclosed:
            raise DataError(f"{self.path}, row {len(grid.widths)}: a quote is left open")
        return grid, extents

    def _check_widths(
        self, headings: list[str], widths: np.ndarray, extents: np.ndarray, kept: np.ndarray
    ) -> None:
        named = max(k + 1 for k, heading in enumerate(headings) if heading.strip())
        wrong = kept & ((widths < named) | (extents > len(headings)))
        if wrong.any():
            at = wrong.argmax()
            advice = (
                "give it a cell for each column, or delete it"
                if widths[at] < named
                else f"put quotes round a cell that holds {self.separator!r}"
            )
            raise DataError(
                f"{self.path}, row {at + 1}: the header has {len(headings)} cells, "
                f"and this row has {widths[at]}; {advice}"
            )


def empty_row(separator: str, width: int) -> str:
    """A row of missing values. Its quotes tell it from an empty row, which is dropped."""
    return '""' + separator * (width - 1)


def _decoded(path: FilePath, encoding: str) -> str:
    if suffix(path) in WORKBOOKS:
        raise DataError(f"{path}: this is a workbook; save the sheet as CSV UTF-8")
    advice = "save it as CSV UTF-8, or give its encoding, as in --encoding cp1252 or utf-16"
    return read_text(path, encoding, advice)


def _lines(text: str) -> Iterator[str]:
    return (line[0] for line in re.finditer(r".*\n|.+", text))


def _filled(row: Header) -> int:
    return sum(map(bool, map(str.strip, row.cells)))


def _extent(row: Header) -> int:
    """How many cells there are, up to the last that holds anything."""
    return max(k + 1 for k, cell in enumerate(row.cells) if cell.strip())
