"""Runs a partitioned step on threads of this process, and compares it with the step as it was traced.

A worker waits for a sum in a queue, which holds none of TensorFlow's threads, however few there are.
"""

import functools
import itertools
import threading
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from launcher.data_parallel.program import Executable, Place, Source
from launcher.data_parallel.step import Step
from launcher.partition.graph import Function, as_attrs
from launcher.partition.messages import Transport

_PATIENCE = 300  # seconds, after which the workers are taken to be waiting for each other
_meetings = {}
_groups = itertools.count()


def _inbox_name(rank):
    return f"simulated_inbox_{rank:03}"


@functools.cache
def _inbox(rank):
    return tf.raw_ops.FIFOQueueV2(component_types=[tf.float64], shared_name=_inbox_name(rank))


class _Meeting:
    """The last worker to bring its part hands the sum to all."""

    def __init__(self, workers):
        self._inboxes = [_inbox(rank) for rank in range(workers)]
        self._lock, self._parts, self._is_broken = threading.Lock(), {}, False
        self.lengths = []

    def bring(self, vector, rank):
        with self._lock:
            assert not self._is_broken, "another worker has failed"
            assert rank not in self._parts, "a worker sent two messages at once"
            self._parts[rank] = vector.copy()
            if len(self._parts) == len(self._inboxes):
                parts, self._parts = [part for _, part in sorted(self._parts.items())], {}
                self.lengths.append(len(vector))
                with np.errstate(all="ignore"):
                    self._hand_out(functools.reduce(np.add, np.stack(parts)))

    def break_up(self):
        with self._lock:
            self._is_broken = True
            self._hand_out(np.zeros(0))

    def clear(self):
        for inbox in self._inboxes:
            for _ in range(int(tf.raw_ops.QueueSizeV2(handle=inbox))):
                tf.raw_ops.QueueDequeueV2(handle=inbox, component_types=[tf.float64])

    def _hand_out(self, total):
        for inbox in self._inboxes:
            tf.raw_ops.QueueEnqueueV2(handle=inbox, components=[tf.constant(total.astype(np.float64))])


def _bring(vector, rank, group):
    _meetings[int(group)].bring(vector, int(rank))


@tf.function(autograph=False)
def _registered():
    tf.numpy_function(_bring, [0.0, 0, 0], [])


@functools.cache
def _token():
    ops = _registered.get_concrete_function().graph.get_operations()
    return next(op.get_attr("token") for op in ops if op.type == "PyFunc")


def _all_reduce(into, vector):
    """One call, since a message is one op."""
    with into.inside(function := Function()):
        given = [vector, into.place["rank"], into.place["group"]]
        into.controls = [into.node("PyFunc", given, token=_token(), Tout=[])]
        inbox = into.op("FIFOQueueV2", component_types=[tf.float64], shared_name=_inbox_name(0))
        total = into.op("QueueDequeueV2", inbox, component_types=[tf.float64])
        function.outputs, function.effects = [into.cast(total, vector.dtype)], [total.node]
    kind, captured = "StatefulPartitionedCall", list(function.captures)
    attrs = as_attrs(kind, {"Tin": [each.dtype for each in captured], "Tout": [vector.dtype]})
    call = into.add(f"{into.scope}/call", kind, captured, [vector.dtype], attrs)
    call.called = {"f": [function]}
    return call.outputs[0]


class Outcome(NamedTuple):
    partitioned: object  # of the last step

    @property
    def shared_share(self):
        work = self.partitioned.work
        return work.shared / (work.shared + sum(work.repeated.values()) or 1)

    @property
    def culprits(self):
        return sorted({node.kind for node in self.partitioned.work.repeated})

    @property
    def messages(self):
        return len(self.partitioned.messages)


class Workers:
    """Workers for `function`, traced for batches like `example`, whose rows end at these shares of a batch.

    With `dynamic` true, the graph doesn't know the batch's length; with "all", only a last axis's.
    """

    def __init__(self, function, example, cuts=(0.2, 0.7), dynamic=False):
        self.concrete = trace(function, example, dynamic)
        self.step, self._cuts = Step(self.concrete, Transport(_all_reduce)), cuts
        self.copies = [
            {at: tf.Variable(each) for at, each in self.step.variables.items()} for _ in range(len(cuts) + 1)
        ]
        self._executables, self._draws = {}, None
        self.outcome = self.sent = None  # of the last step; `sent` has the length of each message

    def __call__(self, batch):
        """Each worker's outputs, flattened."""
        given = tf.nest.flatten(tf.nest.map_structure(_as_tensor, batch), expand_composites=True)
        arguments = self.step.arguments([*given, *self.concrete.captured_inputs])
        total, with_rows = self.step.rows(arguments, len(self.copies))
        variant = self.step.variant(with_rows, total)
        if with_rows not in self._executables:
            others = [Executable(_renamed(variant.others, rank)) for rank in range(1, len(self.copies))]
            self._executables[with_rows] = [variant.own, *others]
        for each in self._executables[with_rows]:  # Random ops go on from where another variant left them.
            each.draws = each.draws if self._draws is None else self._draws
        found, self.sent = _run(
            self._executables[with_rows], arguments, self.copies, _bounds(total, self._cuts)
        )
        self.outcome, self._draws = Outcome(variant.partitioned), variant.own.draws
        return found

    def check(self, batch, tolerance=1e-4):
        """Take a step on the workers and one alone, and compare the outputs and the variables."""
        found, alone = self(batch), self.concrete(*tf.nest.map_structure(_as_tensor, batch))
        wanted = [each for each in tf.nest.flatten(alone, expand_composites=True) if tf.is_tensor(each)]
        for rank, copies in enumerate(self.copies):
            assert len(found[rank]) == len(wanted)
            for at, each in enumerate(wanted):
                if not (rank and at in self.outcome.partitioned.on_lead):
                    _assert_close(found[rank][at], each, tolerance, f"output {at} on worker {rank}")
            for at, each in self.step.variables.items():
                _assert_close(copies[at], each, tolerance, f"{each.name} on worker {rank}")
        return self.outcome


def trace(function, example, dynamic):
    specs = tf.nest.map_structure(lambda each: _spec(_as_tensor(each), dynamic), example)
    return tf.function(function).get_concrete_function(*specs)


def assert_as_one_process(function, batches, cuts=(0.2, 0.7), dynamic=False, tolerance=1e-4):
    """Call `function(*batch)` for each batch, alone and on `Workers`."""
    batches = list(batches)
    workers = Workers(function, batches[0], cuts, dynamic)
    return [workers.check(batch, tolerance) for batch in batches][-1]


def _run(executables, arguments, copies, bounds):
    _meetings[group := next(_groups)] = meeting = _Meeting(len(bounds))

    def work(rank):
        (begin, end), own = bounds[rank], list(arguments)
        for at, source in enumerate(executables[rank].program.sources):
            if source is Source.ROWS:
                own[at] = own[at][begin:end]
            elif source is Source.VARIABLE:
                own[at] = copies[rank][at].handle
            elif source is Source.LEAD and rank:
                own[at] = None
        return executables[rank](Place(begin, end, bounds[-1][1], rank, len(bounds), group), own)

    with ThreadPoolExecutor(len(bounds)) as pool:
        futures = [pool.submit(work, rank) for rank in range(len(bounds))]
        try:
            ended, waiting = wait(futures, _PATIENCE, FIRST_EXCEPTION)
        finally:
            if not all(each.done() for each in futures):
                meeting.break_up()
    _meetings.pop(group).clear()
    for each in ended:
        each.result()
    assert not waiting, "the workers wait for each other"
    return [each.result() for each in futures], meeting.lengths


def _renamed(program, rank):
    """Workers are processes, so they never have two functions or queues of one name."""
    name, inboxes = program.name.encode(), (_inbox_name(0).encode(), _inbox_name(rank).encode())
    own = name.replace(b"step", b"s%03d" % rank)
    return program._replace(library=[each.replace(name, own).replace(*inboxes) for each in program.library])


def _bounds(total, cuts):
    ends = [0]
    for at, cut in enumerate(cuts):
        ends.append(total and min(max(ends[-1] + 1, round(cut * total)), total - len(cuts) + at))
    return list(itertools.pairwise([*ends, total]))


def _as_tensor(value):
    return value if tf.is_tensor(value) else tf.constant(value)


def _spec(tensor, dynamic):
    if not (dynamic and isinstance(tensor, tf.Tensor) and tensor.shape.rank):
        return tf.type_spec_from_value(tensor)
    open_axes = max(1, tensor.shape.rank - tensor.dtype.is_floating) if dynamic == "all" else 1
    return tf.TensorSpec([None] * open_axes + tensor.shape[open_axes:], tensor.dtype)


def _assert_close(found, wanted, tolerance, where):
    assert found.dtype == wanted.dtype, where
    found, wanted = np.asarray(found), np.asarray(wanted)
    assert found.shape == wanted.shape, where
    if wanted.dtype.kind in "biuOS":
        np.testing.assert_array_equal(found, wanted, where)
    else:
        found, wanted = (
            each.astype(np.result_type((each.dtype.kind == "c" and complex) or float))
            for each in (found, wanted)
        )
        scale = max(1, np.abs(wanted[np.isfinite(wanted)]).max(initial=0))
        np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance * scale, err_msg=where)
