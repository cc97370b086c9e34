import polars as pl
import pytest

from llmortem.text.patterns import widened


def test_a_widened_pattern_misses_nothing_that_the_pattern_finds():
    pattern, texts = r"^[\w.-]+ \d\\w", pl.Series([r"hôte-1 ٣\w", r"pod 1\w", r"→ 1\w", r"pod x\w", "pod 1\\x"])
    assert texts.str.contains(pattern).to_list() == [True, True, False, False, False]
    assert texts.str.contains(widened(pattern)).to_list() == [True, True, True, False, False]


def test_a_negated_set_is_not_widened():
    with pytest.raises(ValueError, match="negated"):
        widened(r"[^\]\w]")
