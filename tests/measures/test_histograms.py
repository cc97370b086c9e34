import math

import polars as pl
import pytest

from llmortem.measures.histograms import quantile, share_above


def rows(*buckets):
    return pl.DataFrame(buckets, schema=dict.fromkeys(("lower", "upper", "count"), pl.Float64), orient="row")


WITH_A_GAP = rows((0, 1, 25), (0, 1, 25), (4, 8, 40), (8, None, 10))


@pytest.mark.parametrize(
    ("share", "expected"), [(0.25, (0.5, 0, 1)), (0.5, (1, 0, 1)), (0.7, (6, 4, 8)), (0.95, (8, 8, math.inf))]
)
def test_a_quantile_is_interpolated_within_its_bucket(share, expected):
    assert quantile(WITH_A_GAP, share) == pytest.approx(expected)


@pytest.mark.parametrize(("limit", "expected"), [(1, (0.5, 0.5, 0.5)), (6, (0.3, 0.1, 0.5)), (20, (0.1, 0, 0.1))])
def test_a_share_is_exact_on_an_edge_and_bounded_within_a_bucket(limit, expected):
    assert share_above(WITH_A_GAP, limit) == pytest.approx(expected)


def test_buckets_of_two_sources_may_overlap():
    assert quantile(rows((0, 10, 10), (4, 5, 10)), 0.75).value == pytest.approx(5)


def test_nothing_counted_gives_no_figure():
    assert (quantile(rows(), 0.5), share_above(rows((0, 1, 0)), 1)) == (None, None)
