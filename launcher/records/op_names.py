"""What an op's name says: its layer, its pass, and the name that it had in the user's graph."""

import functools
import re
from collections.abc import Iterator

SUM_NAME = "all_reduce"  # of a shared step's sums, and the scope of the ops that pack them
OTHERS = "(all further names)"  # the step that counts one-off calls once there are too many names
EAGER_COPY = "eager copy"  # in place of the name of a tensor that an eager op sends
SUM_EVENT = "SumOfWorkers"  # in a profile, with the size of a sum
MOVED_MAP = "MovedMap/"  # the scope of an input pipeline's ops that the workers run
MOVED_MAP_TYPE = "MovedMap"  # A profile has one op of this type for each stretch of them.
_GRADIENT = re.compile(r"(?:^|.*/)(?:gradients(?:_\d+)?|gradient_tape)/")
# The prefix that TensorFlow gives the ops of a function, a loop or a branch when it inlines them.
_INLINED = re.compile(
    r"(?:^|.*/)(?:(?:body|cond|then|else|branch\d+)/_\d+|(?:Stateful)?PartitionedCall(?:_\d+)?)/"
)
_NUMBER = re.compile(r"(?:_\d+)+$")
_SUM = re.compile(rf"(?:^|/){SUM_NAME}(?:\.\d+)?$")


def is_sum(name: str) -> bool:
    return SUM_NAME in name and bool(_SUM.search(name))


def is_gradient(name: str) -> bool:
    return "gradient" in name and bool(_GRADIENT.match(name))


def unnumbered(scope: str) -> str:
    return _NUMBER.sub("", scope)


def as_built(name: str) -> str:
    return _INLINED.sub("", name)


@functools.lru_cache(maxsize=100_000)
def scopes(name: str) -> tuple[str, ...]:
    """The name scopes that a user may have chosen, outermost first. Ops' own scopes have capitals."""
    for form in (name, as_built(name)):
        found = []
        for part in forward_name(form).split("/")[:-1]:
            if not part[:1].islower() or unnumbered(part) in ("while", "cond") or part.endswith("_grad"):
                break
            found.append(part)
        if found:
            return tuple(found)
    return ()


def kin(name: str) -> Iterator[str]:
    """Names under which the graph may know an op, or the forward op that it belongs to; the nearest first."""
    for form in dict.fromkeys((name, as_built(name), forward_name(as_built(name)), forward_name(name))):
        while form:
            yield form.removesuffix("_grad")
            form = form.rpartition("/")[0]


def forward_name(name: str) -> str:
    first = re.search(r"(?:^|/)(?:gradients(?:_\d+)?|gradient_tape)/", name)
    return name[first.end() :] if first else name
