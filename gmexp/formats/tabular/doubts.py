"""Warnings for rows that may not be what they are read as: headers, units, errors and totals.

Each such row could also be data, so none is dropped.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import compress, filterfalse

import numpy as np

from gmexp._base.errors import listing, warn
from gmexp.formats.text import shown

from .cells import MISSING_MARKS, NUMBERS, Cells, Matcher, folded, is_number, number
from .sheet import PREVIEW, Sheet

_SUMMARY = re.compile(r"(?:(?:grand |sub-?)?totals?|sum|mean|average) ?:?")
MOST_UNIT_ROWS = 3  # a logger may put a description and a method beside the units
FEWEST_NUMBERS, MOST_WORDS = 12, 5  # distinct ones: "1", "2" and "3+" are ordinary labels
_YEAR = re.compile(r"(?:1[89]|20)\d\d")


def check_rows(
    sheet: Sheet,
    declared: list[Cells | None],
    doubt_header: bool,
    is_missing: Callable[[str], bool] | None,
    are_text: list[bool],
) -> None:
    """`declared` has the columns whose states are declared, so that `total` may be one.

    Words among numbers are sought, in the columns that `are_text`, if `is_missing` is given. A
    model's numeric columns refuse them anyway.
    """
    if not len(sheet.rows):
        return
    totals = _totals(sheet, set(map(id, declared)))
    if (row := _second_header(sheet)) is not None:
        warn(f"{sheet.path}, row {row} repeats the header, and is read as data", UserWarning)
    elif doubt_header and _header_is_data(sheet):
        warn(
            f"{sheet.path}, row {sheet.header.row} is read as the header, but looks like data: "
            f"{listing(sheet.header.cells, 5)}. If the file has no header, add one or give "
            "read_data header=False; if this is its header, give header=True",
            UserWarning,
        )
    elif is_missing and (found := _units(sheet, is_missing)):
        warn(f"{sheet.path}, row {found}; delete the row if it is not data", UserWarning)
    elif is_missing and not totals:
        for heading, cells in compress(sheet.columns, are_text):
            if (k := _stray_word(cells, is_missing)) is not None:
                warn(
                    f"{sheet.path}, row {sheet.rows[k]}, column {heading.strip()!r}: "
                    f"{shown(cells.text(k))} is not a number, so the column's numbers are read as "
                    "text (if it marks a missing value, use --missing)",
                    UserWarning,
                )
    if totals:
        advice = "and is read as data; delete it if it is not"
        warn(f"{sheet.path}, row {totals}, {advice}", UserWarning)


def _second_header(sheet: Sheet) -> int | None:
    """The first row that repeats the header, as in joined files."""
    if not sheet.may_repeat_header():
        return None
    repeats = []
    for heading, cells in sheet.columns:
        alike = [text.strip().lower() == heading.strip().lower() for text in cells.texts]
        if not any(alike):
            return None
        repeats.append(np.array(alike)[cells.codes])
    same = len(repeats) > 1 and np.all(repeats == repeats[0])
    return sheet.rows[repeats[0].argmax()] if same else None


def _header_is_data(sheet: Sheet) -> bool:
    """Whether the headings resemble the cells under them, and no word heads a column of numbers."""
    headings = [heading.strip() for heading, _ in sheet.columns]
    if sheet.names:  # such as 0, 1, 2, which a row of states may match by chance
        alike = [row for row in sheet.rows_above() if all(map(is_number, row.cells))]
        matcher = Matcher(sheet.names)
        matched = len({matcher.candidates(heading)[1] for heading in headings} - {()})
        if not (alike or matched < min(len(headings), len(sheet.names))):
            return False
    worded = (cells for text, cells in sheet.columns if not (is_number(text) or _is_blank(text)))
    if any(cells.numbers(NUMBERS, _is_blank, ()) for cells in worded):  # the usual case, quickly
        return False
    numeric, recurring = [], 0
    for heading, (_, cells) in zip(headings, sheet.columns, strict=True):
        texts = {text.strip() for text in cells.first_texts(PREVIEW) if not _is_blank(text)}
        recurring += heading in texts
        if texts and all(map(is_number, texts)) and not _is_blank(heading):
            if not is_number(heading):
                return False
            numeric.append(heading)
    if not numeric:
        return 2 * recurring > len(headings)
    counted = headings == list(map(str, range(len(headings))))  # as pandas names columns
    years = len(numeric) > 1 and all(map(_YEAR.fullmatch, numeric)) and numeric == sorted(numeric)
    return recurring == len(headings) or not (counted or years)


def _units(sheet: Sheet, is_missing: Callable[[str], bool]) -> str | None:
    """The number of the first row, and the evidence, if it has words above columns of numbers."""
    found, numbers, top = [], 0, min(MOST_UNIT_ROWS, len(sheet.rows) // 2)
    for (heading, cells), first in zip(sheet.columns, sheet.texts(0), strict=True):
        if is_number(first):
            numbers += 1
        elif not is_missing(first) and any(map(is_number, cells.first_texts(MOST_UNIT_ROWS + 2))):
            below = cells.among(slice(top, None)).texts
            rest = filterfalse(is_number, below)
            if all(is_missing(t) or _is_blank(t) for t in rest) and any(map(is_number, below)):
                found.append((heading.strip(), first.strip()))
    if len(found) <= numbers:
        return None
    headings, units = zip(*found, strict=True)
    return (
        f"{sheet.rows[0]} looks like units ({listing(units, 5)}), so the numbers "
        f"in {listing(headings, 5)} are read as text"
    )


def _stray_word(cells: Cells, is_missing: Callable[[str], bool]) -> int | None:
    """The first cell that is no number, if only a few texts among many numbers are none."""
    if sum(map(is_number, cells.texts[: FEWEST_NUMBERS + MOST_WORDS])) < FEWEST_NUMBERS:
        return None
    words = [k for k, text in enumerate(cells.texts) if not (is_number(text) or is_missing(text))]
    return int(np.argmax(cells.codes == words[0])) if 0 < len(words) <= MOST_WORDS else None


def _totals(sheet: Sheet, declared: set[int]) -> str | None:
    """The number of a row that summarises the others, followed by the evidence."""
    columns, n_rows = [cells for _, cells in sheet.columns], len(sheet.rows)
    if n_rows < 3:
        return None
    for row in dict.fromkeys([0, n_rows - 3, n_rows - 2, n_rows - 1]):
        texts = sheet.texts(row)
        worded = {text for text in set(texts) if not (is_number(text) or _is_blank(text))}
        if len(worded) == 1 == texts.count(text := min(worded)) and any(map(is_number, texts)):
            cells = columns[texts.index(text)]
            labelled = id(cells) not in declared and _SUMMARY.fullmatch(folded(text))
            if labelled and np.count_nonzero(cells.codes == cells.codes[row]) == 1:
                return f"{sheet.rows[row]} is labelled {shown(text)}"
    numeric = [cells for cells, text in zip(columns, texts, strict=True) if is_number(text)]
    fewest = 3 if len(numeric) > 1 else 6  # terms: fewer may add up by chance
    if numeric and all(_ends_in_sum(cells, fewest) for cells in numeric):
        return f"{sheet.rows[-1]} is the sum of the rows above it"
    return None


def _ends_in_sum(cells: Cells, fewest: int) -> bool:
    for values in _readings(cells):
        terms, last = values[:-1], values[-1]
        if not ((largest := max(terms.max(), -terms.min())) < 1e300 and abs(last) < 1e300):
            return False
        adds_up = abs(last) > largest and abs(terms.sum() - last) <= 1e-4 * abs(last)
        if adds_up and np.count_nonzero(terms) >= fewest:
            return True
    return False


def _readings(cells: Cells) -> Iterator[np.ndarray]:
    """A column's numbers under each decimal mark that it may have. A missing value is 0."""
    if found := cells.numbers(NUMBERS, _is_blank, ()):
        yield np.nan_to_num(found[0]) if np.isnan(found[0]).any() else found[0]
        return
    for mark in NUMBERS:
        with suppress(ValueError):
            distinct = [0.0 if _is_blank(text) else number(text, mark) for text in cells.texts]
            yield np.array(distinct)[cells.codes]


def _is_blank(text: str) -> bool:
    return not text.strip() or text.strip().lower() in MISSING_MARKS
