"""The one process that runs the script. It hands each step to the workers, and computes its own share."""

import contextlib
import functools
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from launcher.collectives import in_graph
from launcher.collectives.group import Group, lost
from launcher.data_parallel import agreement, commands, program, replicas, row_cache, steps
from launcher.data_parallel.balance import Balance, Stopwatch
from launcher.data_parallel.generations import LeadGenerations
from launcher.data_parallel.pipeline import Prepared, Preparer
from launcher.data_parallel.program import Place, Source
from launcher.data_parallel.roles import Options
from launcher.data_parallel.step import Step, Variant
from launcher.internals import tensorflow as internals

_COMPARE_EVERY = 256  # steps, and before that at each power of two


@dataclass(eq=False)
class Scatter:
    """A batch whose rows went to the workers ahead of its step."""

    bounds: list[tuple[int, int]]
    tensors: Sequence[Any]
    prepared: Future[Prepared] | None  # if the tensors are raw: the lead's own rows, prepared

    @property
    def total(self) -> int:
        return self.bounds[-1][1]


class _LostError(Exception):
    """A worker is gone, and the next group will do without it or have another."""


class Lead:
    def __init__(self, generations: LeadGenerations, observer: steps.Observer, options: Options) -> None:
        self.workers = len(generations.role.names)
        self.spans_hosts = len(set(generations.role.machines)) > 1
        self.steps = steps.Steps(observer, options.gradient_type if self.spans_hosts else "float32")
        self._generations, self._replicas, self._options = generations, replicas.Replicas(), options
        self._trained: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._seen: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._calls: weakref.WeakKeyDictionary[Step, int] = weakref.WeakKeyDictionary()
        self._preparing = ThreadPoolExecutor(1, "launch input")
        self._has_lost = False  # A group has ended, to drop a lost worker or to add one.
        self._unsent: list[Callable[[], None]] = []  # scatters, sent after the next step's own commands
        self._graph_s = self._sums_s = self._scattering_s = self._meanwhile_s = 0.0  # for the report

    def has_trained(self, variable: Any) -> bool:
        return id(variable) in self._trained

    def scatter(self, batch: Sequence[Any], preparer: Preparer | None = None) -> Scatter | None:
        """Sends rows of a coming batch: raw rows to all workers, or final ones to those on other hosts."""
        tensors = batch if preparer else [each for each in batch if each.dtype.is_numeric and each.shape.rank]
        total, chosen = program.common_rows(tensors, self.workers)
        if not total:
            return None
        began = time.monotonic()
        with contextlib.suppress(_LostError), self._in_group() as group:
            bounds, tensors = self._bounds(total), [tensors[at] for at in chosen]
            recipe = preparer.recipe if preparer and self._replicas.add(preparer) else None
            self._replicas.add(scatter := Scatter(bounds, tensors, None))
            number = self._replicas.number(scatter)
            how = self._replicas.number(preparer) if preparer else None
            # The lead comes last, or its own preparing would hold up the others' rows.
            for rank, (begin, end) in reversed(list(enumerate(bounds))):
                if preparer or group.is_remote(rank):
                    rows = [internals.view(each)[begin:end] for each in tensors]
                    place = Place(begin, end, total, rank, group.size)
                    command = commands.Scatter(number, rows, place, how, recipe)
                    if preparer and not rank:
                        scatter.prepared = self._preparing.submit(preparer, rows, place, number)
                    elif group.is_remote(rank):
                        self._unsent.append(functools.partial(self._send_remote, group, rank, command))
                    else:
                        group.send(rank, command)
            self._scattering_s += time.monotonic() - began
            return scatter
        return None

    def _send_remote(self, group: Group, rank: int, scatter: commands.Scatter) -> None:
        group.send(rank, scatter._replace(rows=[self._cached.pack(rank, each) for each in scatter.rows]))

    def flush(self) -> None:
        """Sends the queued scatters now, because their step is the very next."""
        unsent, self._unsent = self._unsent, []
        with contextlib.suppress(tf.errors.UnavailableError):  # The step finds that out too.
            for send in unsent:
                send()

    def takes_prepared_rows(self, concrete: Any, total: int) -> bool:
        """Whether the step can run on rows that each worker has prepared for itself."""
        if isinstance(step := self.steps.of(concrete), str) or step.has_prelude:
            return False
        return bool(step.inputs.batched and self._variant(step, tuple(step.inputs.batched), total))

    def run(
        self,
        concrete: Any,
        inputs: Sequence[Any],
        scatter: Scatter | None = None,
        whole: Callable[[], Sequence[Any]] | None = None,
        meanwhile: Callable[[], None] = lambda: None,
    ) -> Any:
        """What `concrete` returns for these flat inputs, which end with its captures.

        After a scatter of raw rows, `inputs` has only the lead's rows, and `whole` returns inputs with all.
        `meanwhile` is called whenever the other workers have been started. It must not use the group.
        """
        if isinstance(step := self.steps.of(concrete), str):
            self.steps.observer.not_shared(step)
            return internals.pack_outputs(concrete, internals.call_as_traced(concrete, inputs))
        with internals.errors_as_of(concrete):
            arguments = step.arguments(inputs)
            if scatter and whole:
                total, with_rows = scatter.total, tuple(step.inputs.batched)
            else:
                total, with_rows = step.rows(arguments, self.workers)
            if not (variant := total and self._variant(step, with_rows, total)):
                if step.has_gradients and not step.inputs.batched:
                    self.steps.observer.not_shared(_NO_BATCH)
                return internals.pack_outputs(concrete, steps.run_alone(concrete, step, inputs, arguments))
            done: list[list[Any]] = []
            began, tries = time.monotonic(), 0
            while not done:
                with contextlib.suppress(_LostError), self._in_group() as group:
                    if scatter and not (scatter.total == total and self._replicas.has(scatter)):
                        scatter, arguments = None, step.arguments(whole()) if whole else arguments
                    tries += 1
                    self._share(group, step, variant, arguments, total, scatter, meanwhile, done.append)
            plumbing_s = self._scattering_s + time.monotonic() - began - self._graph_s - self._meanwhile_s
            self._scattering_s = 0
            self.steps.observer.spent(self._graph_s, self._sums_s, plumbing_s)
            if self._has_lost and self._generations.group:
                self._has_lost = False
                self.steps.observer.regrouped(time.monotonic() - began, min(1, tries - 1))
        return internals.pack_outputs(concrete, done[0])

    def _variant(self, step: Step, with_rows: tuple[int, ...], total: int) -> Variant | None:
        step.is_atomic = self._options.restarts > 0
        return self.steps.variant(step, with_rows, total)

    def close(self) -> None:
        """Tells the workers that no step follows, or they would log an error when this process exits."""
        self._preparing.shutdown(cancel_futures=True)
        if group := self._generations.group:
            with contextlib.suppress(tf.errors.OpError):
                for rank in range(1, group.size):
                    group.send(rank, None)
            group.close()
            self._generations.group = None

    def _bounds(self, total: int) -> list[tuple[int, int]]:
        # With these settings, an uneven split would show in the result.
        is_even = internals.is_deterministic() or self._options.batch_statistics == "worker"
        if (group := self._generations.group) and group.on_devices:
            is_even = True  # A worker's time would include its waiting for the others.
        return program.bounds(total, self._balance.workers) if is_even else self._balance.bounds(total)

    def _share(
        self,
        group: Group,
        step: Step,
        variant: Variant,
        arguments: list[Any],
        total: int,
        scatter: Scatter | None,
        meanwhile: Callable[[], None],
        on_done: Callable[[list[Any]], None],
    ) -> None:
        """Runs the step on the group. `on_done` gets the outputs, after which a loss does not repeat it."""
        bounds = scatter.bounds if scatter else self._bounds(total)
        # The report takes the bytes of a program's first run, so no timings travel in that one.
        measures = self._balance.is_due() and self._replicas.has(variant.own)
        self._start_workers(group, step, variant, arguments, bounds, scatter, measures)
        self._stopwatch.start()
        self.flush()
        began = time.monotonic()
        meanwhile()
        self._meanwhile_s = time.monotonic() - began
        prepared = scatter.prepared if scatter else None
        own = [
            program.rows_of(each, *bounds[0]) if source is Source.ROWS and not prepared else each
            for each, source in zip(arguments, variant.others.sources, strict=True)
        ]
        restored = variant.at_risk if self._generations.outlives_a_loss else ()
        before = group.bytes_summed
        rebalance = (lambda: self._balance.observe(self._stopwatch.all_gather())) if measures else None
        with self._replicas.stepping(step, restored), in_graph.summing_over(group, rebalance):
            began, waited_s = time.monotonic(), group.waited_s
            on_done(step.run(variant, Place(*bounds[0], total, 0, group.size), own))
            self._graph_s, self._sums_s = time.monotonic() - began, group.waited_s - waited_s
        self._stopwatch.stop(bounds[0][1], prepared.result().span if prepared else (0, 0))
        self.steps.report_run(variant, group.size, total, group.bytes_summed - before)
        if variant.others.has_checks:
            group.barrier()
        self._after_step(group, step)

    def _start_workers(
        self,
        group: Group,
        step: Step,
        variant: Variant,
        arguments: list[Any],
        bounds: list[tuple[int, int]],
        scatter: Scatter | None,
        measures: bool,
    ) -> None:
        update, held = self._replicas.update(step, variant, arguments)
        freed, self._replicas.freed = self._replicas.freed, []
        settings = internals.is_deterministic(), tf.config.experimental.tensor_float_32_execution_enabled()
        number, draws = self._replicas.number(variant.own), internals.view(step.draws(variant))
        fed = [(at, how) for at, how in enumerate(variant.others.sources) if how in (Source.ROWS, Source.FED)]
        tensors = scatter.tensors if scatter else ()
        if scatter and scatter.prepared:
            tensors = scatter.prepared.result().tensors
        sent = {id(each): at for at, each in enumerate(tensors)}
        # Remote workers come first, since their threads send while the lead serves the others.
        for rank in sorted(range(1, group.size), key=group.is_remote, reverse=True):
            own, (begin, end) = list(held), bounds[rank]
            for at, source in fed:
                if source is Source.FED:
                    own[at] = internals.view(arguments[at])
                elif scatter and (scatter.prepared or group.is_remote(rank)) and id(arguments[at]) in sent:
                    own[at] = commands.Scattered(self._replicas.number(scatter), sent[id(arguments[at])])
                else:
                    own[at] = internals.view(arguments[at])[begin:end]
            place = Place(begin, end, bounds[-1][1], rank, group.size)
            group.send(rank, commands.Run(number, own, place, draws, settings, freed, bool(update), measures))
        if update:
            group.broadcast(update)

    def _after_step(self, group: Group, step: Step) -> None:
        self._calls[step] = calls = self._calls.get(step, 0) + 1
        if calls.bit_count() == 1 or not calls % _COMPARE_EVERY:
            self._compare(group, step)
        if calls == 1:
            weights = {id(each): each for each in step.variables.values() if each.trainable}
            if weights.keys() - self._seen.keys():
                self._replicas.note_new_model()
            self._seen.update(weights)
            if step.has_gradients:
                self._trained.update(weights)
                self.steps.observer.training("shared")

    def _compare(self, group: Group, step: Step) -> None:
        variables = [each for at, each in step.variables.items() if at not in step.read_only]
        for rank in range(1, group.size):
            group.send(rank, commands.Compare(list(map(self._replicas.number, variables))))
        for at, (rank, distance) in agreement.broadcast_and_compare(group, variables).items():
            name = variables[at].name.removesuffix(":0")
            raise agreement.DisagreementError(
                f"{agreement.describe(group, name, rank, distance)} after the same steps, which is more than "
                "rounding. Something writes to it during a step, such as a py_function, an input pipeline or "
                "another thread; write it between steps"
            )

    def _end_group(self, failure: commands.Failure) -> commands.Failure:
        self._replicas, self._unsent, self._has_lost = replicas.Replicas(), [], not failure.task
        return self._generations.fail(failure)

    @contextlib.contextmanager
    def _in_group(self) -> Iterator[Group]:
        """Yields the group, forming one if need be. Any error ends it, since the workers are mid-step."""
        generations = self._generations
        try:
            if generations.group and generations.is_outdated:
                self._end_group(commands.Failure())
            if not (group := generations.group):
                group = generations.join_next()
                self._balance, self._stopwatch = Balance(group.size, group.spans_hosts), Stopwatch(group)
                self._cached = row_cache.Index()
            yield group
        except BaseException as error:
            is_ours = not (isinstance(error, Exception) and generations.group and generations.group.is_broken)
            first = self._end_group(commands.Failure(generations.role.names[0] if is_ours else ""))
            if is_ours:
                raise
            if not first.task:
                raise (_LostError() if generations.may_try_again() else lost("a worker was lost")) from None
            self._has_lost = False
            kind = tf.compat.v1.errors.exception_type_from_error_code(first.code)
            raise kind(None, None, f"{first.message} (in the rows of {first.task})") from None


_NO_BATCH = (
    "no batch of rows goes into it. Pass the batch to the tf.function as an argument, or read it from an "
    "iterator outside any loop in the function"
)
