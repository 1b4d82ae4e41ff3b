"""A process that computes its rows of the lead's steps, and runs none of the user's code."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn

import tensorflow as tf

from launcher.collectives import in_graph
from launcher.collectives.group import Group, Store
from launcher.data_parallel import agreement, commands, row_cache
from launcher.data_parallel.balance import Stopwatch
from launcher.data_parallel.devices import Devices
from launcher.data_parallel.generations import WorkerGenerations
from launcher.data_parallel.pipeline import Prepared, Preparer
from launcher.data_parallel.program import Executable, Source
from launcher.data_parallel.roles import Role
from launcher.internals import tensorflow as internals

_LONGEST_MESSAGE = 20_000


def serve(role: Role, incarnation: int, store: Store, devices: Devices) -> NoReturn:
    generations = WorkerGenerations(role, store, devices)
    while True:
        try:
            _Worker(generations.join_next(incarnation)).serve()
        except Exception as error:
            failure = commands.Failure()
            if not (generations.group and generations.group.is_broken):
                is_ops = isinstance(error, tf.errors.OpError)
                code = getattr(error, "error_code", tf.errors.INTERNAL)
                message = error.message if is_ops else repr(error)  # type: ignore[attr-defined]
                failure = commands.Failure(role.names[role.rank], code, message[:_LONGEST_MESSAGE])
            generations.fail(failure)


class _Worker:
    """A worker's state for the life of one group."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._held: dict[int, Any] = {}
        self._stopwatch = Stopwatch(group)
        self._preparing = ThreadPoolExecutor(1)
        self._cache = row_cache.Cache()

    def serve(self) -> None:
        """Obeys the lead's commands until it has no more."""
        while (command := self._group.receive(self._take_rows)) is not None:
            match command:
                case commands.Run():
                    self._run(command)
                case commands.Compare(numbers):
                    agreement.broadcast_and_compare(self._group, [self._held[number] for number in numbers])
        self._group.close()

    def _take_rows(self, command: Any) -> None:
        if isinstance(command, commands.Scatter):
            self._held[command.number] = self._preparing.submit(self._prepare, command)

    def _prepare(self, scatter: commands.Scatter) -> Prepared:
        rows = list(map(self._cache.unpack, scatter.rows))
        if scatter.preparer is None:
            return Prepared(list(map(tf.constant, rows)))
        if scatter.recipe:
            self._held[scatter.preparer] = Preparer(scatter.recipe)
        prepared: Prepared = self._held[scatter.preparer](rows, scatter.place, scatter.number)
        return prepared

    def _run(self, run: commands.Run) -> None:
        held = self._held
        for number in run.freed:
            held.pop(number, None)
        internals.set_deterministic(run.settings[0])
        tf.config.experimental.enable_tensor_float_32_execution(run.settings[1])
        if run.has_update:
            self._update(self._group.broadcast(None))  # type: ignore[arg-type]
        executable, arguments, prepared = held[run.program], [], Prepared([])
        for given, source in zip(run.arguments, executable.program.sources, strict=True):
            if isinstance(given, int):
                arguments.append(held[given].handle if source is Source.VARIABLE else held[given])
            elif isinstance(given, commands.Scattered):
                arguments.append((prepared := held[given.number].result()).tensors[given.at])
            else:
                arguments.append(None if given is None else tf.constant(given))
        if executable.program.draws:
            executable.draws = tf.constant(run.draws)
        self._stopwatch.start()
        with in_graph.summing_over(self._group, self._stopwatch.all_gather if run.measures else None):
            executable(run.place, arguments)
        self._stopwatch.stop(run.place.end - run.place.begin, prepared.span)
        if executable.program.has_checks:
            self._group.barrier()

    def _update(self, update: commands.Update) -> None:
        if update.optimizer:
            _return_freed_memory()
            tf.config.optimizer.set_experimental_options(update.optimizer[0])
            tf.config.optimizer.set_jit(update.optimizer[1])
        self._held |= {number: Executable(program) for number, program in update.programs.items()}
        self._held |= {number: tf.constant(array) for number, array in update.tensors.items()}
        for number, (value, shape) in update.variables.items():
            if number in self._held:
                self._held[number].assign(value, read_value=False)
            else:
                self._held[number] = tf.Variable(value, trainable=False, shape=tf.TensorShape(shape))


def _return_freed_memory() -> None:
    """Returns freed memory to the system, or each of glibc's arenas would keep what earlier models took."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
