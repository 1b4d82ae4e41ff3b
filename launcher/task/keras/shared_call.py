"""One `fit`, `evaluate` or `*_on_batch` that all workers make together."""

from collections.abc import Callable
from typing import Any

from launcher.task.keras import batches, timing
from launcher.task.keras.feed import NOTE_LENGTH, Feed
from launcher.task.keras.flavours import Flavour, Input
from launcher.task.keras.sources import Source, shuffled_alike
from launcher.task.keras.step.compiled import CompiledStep
from launcher.task.keras.stopping import Stopping
from launcher.task.keras.weights import Weights
from launcher.task.workers.board import Board
from launcher.task.workers.group import Group


class SharedCall:
    def __init__(
        self,
        group: Group,
        board: Board,
        flavour: Flavour,
        model: Any,
        mode: str,
        outer: "SharedCall | None",
        warn: Callable[[str], None],
    ) -> None:
        self.group, self.model, self.mode = group, model, mode
        self.weights = Weights(group, flavour, model)
        flag = "stop_training" if mode == "train" else "stop_evaluating"
        self.stopping: Stopping = Stopping(group, board, model, flag, outer.stopping if outer else None)
        self._flavour, self._warn = flavour, warn
        self._kept: list[Any] = []

    def substitute(self, make: Callable[[], Input], x: Any, steps: int | None) -> Input:
        with shuffled_alike(self.group, self._kept):
            source = Source(make(), x, steps, lambda own: Feed(self.group, own.read(), own, self._warn))
        source.agree_on_count(self.group)
        return Input(source, source.count)

    def run(self, step: CompiledStep, data: Any) -> Any:
        """What Keras's `train_function` or `test_function` does with its iterator."""
        is_one_batch = not isinstance(data, Feed)
        feed = Feed(self.group, map(batches.as_tensors, data), None, self._warn) if is_one_batch else data
        knows_rows = self._flavour.knows_rows(self.model, is_one_batch)
        results: list[Any] = []
        for _ in range(1 if is_one_batch else self._flavour.steps_per_execution(self.model)):
            if not self._step(step, feed, knows_rows, results):
                break
        if not results:
            raise StopIteration
        return results[-1]

    def _step(self, step: CompiledStep, feed: Feed, knows_rows: bool, results: list[Any]) -> bool:
        is_level = True
        if feed.notes is None:  # An epoch begins, and a callback may have changed some worker's weights.
            table = self.group.table([*feed.read(), self.weights.fingerprint()])
            feed.notes, is_level = table[:, :-1], (table[:, -1] == table[0, -1]).all()
        if not (part := feed.deal()):
            return False
        ahead = feed.read_ahead()
        note = [*(ahead or [0] * NOTE_LENGTH), self.stopping.wishes]
        if not step.is_built:
            step.build(part, note, knows_rows)
            is_level = False
        if not is_level:
            self.weights.level()
        logs, table = step(part, note, knows_rows)
        feed.notes = table[:, :-1] if ahead else None
        results.append(logs)
        timing.count_rows(part.total or 1)
        self.stopping.hear(table[:, -1])
        return True
