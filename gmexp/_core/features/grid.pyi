from enum import IntFlag

import numpy as np

class Spelling(IntFlag):
    WHOLE = 1
    REAL = 2
    MARKED = 4
    EVIDENT = 8

class Grid:
    starts: np.ndarray
    widths: np.ndarray
    longest: int
    unclosed: bool
    def __init__(self, content: str, separator: int) -> None: ...
    def extents(self) -> np.ndarray: ...
    def starting(self, column: int, rows: np.ndarray, letter: int) -> np.ndarray: ...
    def texts(self, columns: list[int], row: int) -> list[str]: ...
    def distinct(
        self, column: int, rows: np.ndarray, most: int
    ) -> tuple[np.ndarray, list[str]]: ...
    def numbers(
        self, column: int, rows: np.ndarray, mark: int
    ) -> tuple[np.ndarray, np.ndarray]: ...
