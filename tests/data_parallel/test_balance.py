"""Splitting batches by speed, on scripted timings."""

import pytest

from launcher.data_parallel.balance import Balance, Timing


class Cluster:
    """A step takes 3 ms and 1 ms a row. The first one with a new number of rows compiles."""

    def __init__(self, workers, compile_s=0.0):
        self.balance, self.compile_s, self.compiled = Balance(workers), compile_s, set()

    def measure(self, speeds):
        rows = [end - begin for begin, end in self.balance.bounds(140)]
        seconds = [(3 + own / speed) / 1000 for own, speed in zip(rows, speeds, strict=True)]
        extra = [self.compile_s * (each not in self.compiled) for each in enumerate(rows)]
        self.compiled.update(enumerate(rows))
        self.balance.observe(
            [Timing(s, own, s + more) for s, own, more in zip(seconds, rows, extra, strict=True)]
        )
        return rows


@pytest.mark.parametrize("speeds", [(1, 1), (2, 1), (1, 4, 2), (1, 1000)])
def test_rows_follow_the_workers_speeds(speeds):
    cluster = Cluster(len(speeds))
    for now in (speeds, speeds[::-1]):
        *_, rows = (cluster.measure(now) for _ in range(8))
        assert sum(rows) == 140
        assert min(rows) >= 1
        assert rows == pytest.approx([140 * each / sum(now) for each in now], abs=7)


def test_a_small_difference_or_a_tiny_step_moves_nothing():
    for speeds in ((1, 1.04), (50, 100)):
        cluster = Cluster(2)
        assert [cluster.measure(speeds) for _ in range(50)] == [[70, 70]] * 50


def test_after_a_costly_move_a_new_split_must_earn_its_cost_and_a_known_one_comes_at_once():
    cluster = Cluster(2, compile_s=5)
    *_, before = (cluster.measure((2, 1)) for _ in range(3))
    assert before[0] > 85
    assert [cluster.measure((1, 2)) for _ in range(10)] == [before] * 10
    *_, after = (cluster.measure((1, 2)) for _ in range(100))
    assert after[0] < 55
    cluster.measure((2, 1))
    assert cluster.measure((2, 1)) == before
