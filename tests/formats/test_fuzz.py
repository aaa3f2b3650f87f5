"""A few hundred rounds of `fuzz.py` for each parser."""

import pytest

import fuzz


@pytest.mark.parametrize("suffix", fuzz.PARSERS)
def test_a_mutated_file_is_read_or_refused(suffix):
    assert set(fuzz.fuzz(suffix, rounds=300)) == {"read", "refused"}
