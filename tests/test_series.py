import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.timing.series import Histogram, Means, Thinned


@given(st.lists(st.integers(0, 10**10), min_size=1), st.floats(0, 1))
def test_percentiles_agree_with_numpy(values, share):
    histogram = Histogram()
    histogram.add(values)
    assert histogram.percentile(share) == pytest.approx(np.quantile(values, share), rel=0.005, abs=1e-6)


@given(st.lists(st.integers(1, 700), min_size=1, max_size=8))
def test_means_are_those_of_their_stretches_however_the_values_arrive(batches):
    values, means = np.arange(sum(batches)) ** 2, Means()
    for batch in np.split(values, np.cumsum(batches)):
        means.add(batch.tolist())
    starts, found = zip(*means.points(), strict=True)
    assert len(found) <= 400
    assert found == pytest.approx([stretch.mean() for stretch in np.split(values, starts[1:])])


@given(st.integers(1, 5000))
def test_thinning_keeps_both_ends_and_an_even_spacing(count):
    series = Thinned()
    for number in range(count):
        series.add(number, number)
    times = [when for when, _ in series.points]
    assert (times[0], times[-1]) == (0, count - 1)
    assert min(count, 200) <= len(times) <= 401
    assert len(set(np.diff(times[:-1]))) <= 1
