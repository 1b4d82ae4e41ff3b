"""A SavedModel names none of the tasks that a model was placed on, so that it serves without them.

Functions may be traced long before they are saved, so the names are taken out as the file is written. That
needs `saved_model.save._build_meta_graph`, and for Sessions `_SavedModelBuilder._tag_and_add_meta_graph`.
"""

import functools
import re
import warnings
from typing import Any

import tensorflow as tf

_TASK = re.compile(r"/(job:\w+|replica:\d+|task:\d+)")
_jobs: set[str] = set()


@tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
def leave_out(device: str) -> None:
    if isinstance(device, str) and (job := re.search(r"/job:\w+", device)) and job[0] != "/job:localhost":
        _jobs.add(job[0])
        _install()


@functools.cache
def _install() -> None:
    from tensorflow.python.saved_model import builder_impl, save

    try:
        build, add = save._build_meta_graph, builder_impl._SavedModelBuilder._tag_and_add_meta_graph
    except AttributeError as error:
        warnings.warn(f"a SavedModel of a placed model will need its cluster: {error}", stacklevel=2)
        return

    def build_without_tasks(*args: Any, **kwargs: Any) -> Any:
        built = build(*args, **kwargs)
        _strip(built[0].graph_def)
        return built

    def add_without_tasks(builder: Any, meta_graph_def: Any, *args: Any, **kwargs: Any) -> Any:
        _strip(meta_graph_def.graph_def)
        return add(builder, meta_graph_def, *args, **kwargs)

    save._build_meta_graph = build_without_tasks
    builder_impl._SavedModelBuilder._tag_and_add_meta_graph = add_without_tasks


def _strip(graph: Any) -> None:
    for nodes in (graph.node, *(function.node_def for function in graph.library.function)):
        for node in nodes:
            if (job := re.match(r"/job:\w+", node.device)) and job[0] in _jobs:
                node.device = _TASK.sub("", node.device)
