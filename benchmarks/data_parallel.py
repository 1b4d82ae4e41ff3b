"""Keras 3's `fit` on two workers with a core each, beside one worker, tf-keras and PyTorch's DDP."""

import json
import statistics
import sys

from measure import HERE, LAUNCH, Command, output, scratch, spec, verdict

ROUNDS = int(sys.argv[1]) if sys.argv[1:] else 5
KERAS, TORCH = (HERE / "workloads" / f"{name}_models.py" for name in ("keras", "torch"))
LEGACY = "env: {TF_USE_LEGACY_KERAS: 1}"
# The share of one worker's speed to keep, and the least speed against tf-keras.
TARGETS = {"small MLP": (0.45, 1.5), "large MLP": (0.65, 1.5), "lstm": (0.85, 1.0)}


def launch(name: str, workers: int, more: str, *job: object) -> Command:
    path = spec(name, f"cluster: {{worker: {{tasks: {workers}, threads: 1}}}}\npin: true\n{more}")
    return [LAUNCH, "--trace=off", path, *map(str, job)]


with scratch():
    commands = {
        "one": launch("one", 1, "", KERAS, 1),
        "two": launch("two", 2, "data_parallel: true", KERAS, 2),
        "two, own strategy": launch("own", 2, "", KERAS, 2, "--strategy"),
        "two, bfloat16": launch(
            "half", 2, "data_parallel: true\ngradient_type: bfloat16", KERAS, 2, "large MLP"
        ),
        "tf-keras, one": launch("legacy1", 1, LEGACY, KERAS, 1),
        "tf-keras, two": launch("legacy2", 2, LEGACY, KERAS, 2, "--strategy"),
        "PyTorch, one": launch("torch1", 1, "", TORCH),
        "PyTorch, two": launch("torch2", 2, "", TORCH),
    }
    rounds = [{name: json.loads(output(each)) for name, each in commands.items()} for _ in range(ROUNDS)]

for model, (share, speed) in TARGETS.items():
    times = {name: [each[name][model] for each in rounds] for name in commands if model in rounds[0][name]}
    ms = {name: statistics.median(values) for name, values in times.items()}
    print(f"\n{model}")
    for name, values in times.items():
        print(f"  {name:<20} {ms[name]:7.2f} ms  ({min(values):.2f} to {max(values):.2f})")
    for peer in ("tf-keras", "PyTorch"):
        print(f"  {peer} keeps {ms[f'{peer}, one'] / ms[f'{peer}, two']:.2f} of one worker's speed")
    verdict("  share of one worker's speed", ms["one"] / ms["two"], at_least=share)
    verdict("  the same with the script's own strategy", ms["one"] / ms["two, own strategy"], at_least=share)
    verdict("  speed against tf-keras under the strategy", ms["tf-keras, two"] / ms["two"], at_least=speed)
