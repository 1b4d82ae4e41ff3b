"""Calls in a window of the profiler, on made-up events."""

from made_up import LEAD, MS, PEER, report_of, steps

from launcher.records.events import Interval, Op, Profile


def test_a_first_call_whose_collective_the_peer_had_begun_unseen_is_left_out():
    def profile(task, spans, intervals):
        ops = [Op(task, "sum", "CollectiveReduceV2", start * MS, end * MS, 4000) for start, end in spans]
        ops += [Op(task, "product", "MatMul", at * 100 * MS, (at * 100 + 5) * MS) for at in range(4)]
        return Profile(1, 0, 400 * MS, ops, [], [], intervals, task=task, time=50)

    calls = [Interval("step", at + 2, at * 100 * MS, (at * 100 + 99) * MS, graph=1) for at in range(4)]
    later = [(210, 290), (310, 390)]
    # The first sum's last record comes late, and overlaps the second sum.
    lead, peer = (
        profile(LEAD, [(10, 111), (110, 190), *later], calls),
        profile(PEER, [(110, 190), *later], []),
    )
    report = report_of(steps(100), steps(100, task=PEER), lead, peer)
    assert [each.bytes_per_step for each in report.transfers] == [4000] * 2
