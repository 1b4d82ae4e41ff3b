"""Placing a Session's ops before they first run."""

import weakref
from typing import Any

from launcher.internals import table
from launcher.internals.graphs import locked, op_number
from launcher.internals.hooks import Function
from launcher.placement import grouping
from launcher.task.placing import connecting
from launcher.task.placing.describing import Description
from launcher.task.placing.placer import Placer, move
from launcher.task.placing.variables import HOME_DEVICE
from launcher.task.tracing import pace


def install(placer: Placer) -> None:
    placed: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # how many ops of each graph
    at_home: weakref.WeakSet[Any] = weakref.WeakSet()

    @table.MAKE_SESSION.around
    def make(
        original: Function, session: Any, target: Any = "", graph: Any = None, config: Any = None
    ) -> None:
        if not target:
            target, config = connecting.own_master(placer, config)
            at_home.add(session)
        original(session, target, graph, config)

    @table.EXTEND_GRAPH.around
    def extend(original: Function, session: Any) -> None:
        graph = session.graph
        if placed.get(graph) != graph.version and not pace.local.pace.is_untimed:
            with locked(graph):
                _place(placer, graph, placed.get(graph, 0), HOME_DEVICE if session in at_home else None)
                placed[graph] = graph.version
        original(session)


def _place(placer: Placer, graph: Any, last_placed: int, home: str | None) -> None:
    found = Description()
    found.add_session(graph, graph.get_operations())
    has_devices = any(
        node.task for op, node in zip(found.ops, found.nodes, strict=True) if op_number(op) > last_placed
    )
    placer.was_on_one_task = placer.was_on_one_task is not False and not (home or has_devices)
    leaders, assigned = grouping.leaders(found.nodes), set()
    for at, (op, node) in enumerate(zip(found.ops, found.nodes, strict=True)):
        node.is_fixed = op_number(op) <= last_placed and bool(node.task)
        if node.role == "variable" and leaders[at] not in assigned:
            assigned.add(leaders[at])
            if not node.is_fixed and (task := placer.spread(node.sizes[0])):
                node.task, node.is_fixed = task, True
    pairs = zip(found.ops, placer.tasks(found.nodes), strict=True)
    new = [(op, task) for op, task in pairs if op_number(op) > last_placed]
    move((op for op, _ in new), (task for _, task in new), home)
