"""Steps of a script that runs on every worker. Each brings its variables, and all run the lead's graph."""

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from launcher.collectives import in_graph
from launcher.collectives.group import Group, lost
from launcher.data_parallel import program, steps
from launcher.data_parallel.program import Executable, Inputs, Place, Source
from launcher.data_parallel.step import Step, Variant, captured_variables
from launcher.internals import tensorflow as internals

_ATTRIBUTE = "_launch_mirrored_step"


class _Outline(NamedTuple):
    """What the other workers need to know of the lead's step, to find its arguments."""

    inputs: Inputs
    has_prelude: bool
    variables: dict[int, int]  # for each argument, which of the captured variables it is
    constants: dict[int, Any]


class Mirrored:
    def __init__(
        self, group: Group, observer: steps.Observer, gradient_type: str, begin: Callable[[], None]
    ) -> None:
        """All workers call `begin` together, before their first step."""
        self.group, self._begin = group, functools.cache(begin)
        self._steps = steps.Steps(observer, gradient_type if group.spans_hosts else "float32")
        # the variables that have been synchronized before, by id
        self.synchronized: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def step(self, concrete: Any) -> "MirroredStep | None":
        """The function's shared step, or None if it cannot be shared. All workers call it together."""
        if _ATTRIBUTE not in vars(concrete):
            self._begin()
            vars(concrete)[_ATTRIBUTE] = self._agree_on(concrete)
        found: MirroredStep | None = vars(concrete)[_ATTRIBUTE]
        return found

    def _agree_on(self, concrete: Any) -> "MirroredStep | None":
        group, variables = self.group, list(captured_variables(concrete).values())
        specs = [(each.shape.as_list(), each.dtype.name) for each in variables]
        forms = group.all_gather((specs, internals.output_count(concrete)))
        for name, theirs in zip(group.names, forms, strict=True):
            if theirs != forms[0]:
                raise ValueError(
                    f"{name} has built another model than {group.names[0]}: their steps have other variables "
                    "or results. Every worker must build the same model"
                )
        step, outline = self._steps.of(concrete) if group.is_lead else None, None
        if isinstance(step, str):
            self._steps.observer.not_shared(step)
        elif step:
            places = {id(each): at for at, each in enumerate(variables)}
            explicit = len(concrete.graph.inputs) - len(concrete.captured_inputs)
            given: list[Any] = [*[None] * explicit, *concrete.captured_inputs]
            pairs = enumerate(zip(step.inputs.kept, step.inputs.sources, strict=False))
            constants = {at: given[own].numpy() for at, (own, how) in pairs if how is Source.CONSTANT}
            chosen = {at: places[id(each)] for at, each in step.variables.items()}
            outline = _Outline(step.inputs, step.has_prelude, chosen, constants)
        outline = group.broadcast(outline)
        own = step if isinstance(step, Step) else None
        return MirroredStep(group, self._steps, own, outline, variables) if outline else None


class MirroredStep:
    def __init__(
        self, group: Group, all_steps: steps.Steps, step: Step | None, outline: _Outline, variables: list[Any]
    ) -> None:
        """Only the lead has a `step`."""
        self._group, self._steps, self._step, self._outline = group, all_steps, step, outline
        self._inputs = outline.inputs
        self._held = {at: variables[index].handle for at, index in outline.variables.items()}
        self._held |= {at: tf.constant(value) for at, value in outline.constants.items()}
        self._programs: dict[tuple[int, ...], tuple[Executable, list[int]] | None] = {}
        self._draws: dict[int, Any] = {}  # Its programs continue one stream of random numbers.

    @property
    def takes_own_rows(self) -> bool:
        """Whether each worker may bring only its own rows. Otherwise the lead needs the whole batch."""
        return not self._outline.has_prelude and Source.LEAD not in self._inputs.sources

    def run(self, concrete: Any, batch: Sequence[Any], counts: Sequence[int] = ()) -> Any:
        """Runs the step. Returns a list of its one result, or None if it cannot be shared after all.

        `batch` is flat. It has all rows, or with the workers' `counts` only this one's.
        """
        group, inputs = self._group, [*batch, *concrete.captured_inputs]
        try:
            with internals.errors_as_of(concrete):
                arguments = self._arguments(inputs)
                total, with_rows = self._inputs.rows(arguments, group.size)
                bounds = program.bounds(total, group.size)
                if counts:
                    total, with_rows = sum(counts), tuple(self._inputs.batched)
                    bounds = list(itertools.pairwise([0, *itertools.accumulate(counts)]))
                else:
                    for at in with_rows:
                        arguments[at] = program.rows_of(arguments[at], *bounds[group.rank])
                place = Place(*bounds[group.rank], total, group.rank, group.size)
                outputs = self._run(arguments, with_rows, place)
        except tf.errors.OpError:
            if group.is_broken:
                raise lost("a worker has left the group") from None
            raise
        return None if outputs is None else [internals.pack_outputs(concrete, outputs)]

    def _arguments(self, inputs: list[Any]) -> list[Any]:
        kept, sources = self._inputs.kept, self._inputs.sources
        if self._step:
            arguments = self._step.arguments(inputs)
        else:
            arguments = [
                self._held.get(at) if how is not Source.FED or at >= len(kept) else inputs[kept[at]]
                for at, how in enumerate(sources)
            ]
        if made := [at for at in range(len(kept), len(sources)) if sources[at] is Source.FED]:
            values = self._group.broadcast([internals.view(arguments[at]) for at in made if self._step])
            for at, value in zip(made, values, strict=True):
                arguments[at] = arguments[at] if self._step else tf.constant(value)
        return arguments

    def _run(self, arguments: list[Any], with_rows: tuple[int, ...], place: Place) -> list[Any] | None:
        group, step = self._group, self._step
        variant: Variant | None = step and self._steps.variant(step, with_rows, place.total)  # type: ignore[assignment]
        if with_rows not in self._programs:
            sent = group.broadcast(variant and (variant.others, variant.partitioned.on_lead))
            self._programs[with_rows] = sent and (variant.own if variant else Executable(sent[0]), sent[1])
        if not (found := self._programs[with_rows]):
            return None
        executable, on_lead = found
        executable.draws = self._draws.get(executable.program.draws, executable.draws)
        before = group.bytes_summed
        with in_graph.summing_over(group):
            outputs = executable(place, arguments)
        self._draws[executable.program.draws] = executable.draws
        if variant and with_rows:
            self._steps.report_run(variant, group.size, place.total, group.bytes_summed - before)
        if on_lead:
            values = group.broadcast([outputs[at].numpy() for at in on_lead if step])
            for at, value in zip(on_lead, values, strict=True):
                outputs[at] = tf.constant(value, outputs[at].dtype)
        return outputs
