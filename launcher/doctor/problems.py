"""An examination's results to problems, each with its cure."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from launcher.backends import Backend
from launcher.doctor import installing
from launcher.doctor.pairs import Pair
from launcher.doctor.results import HostResult, Results
from launcher.guard.support import CURE
from launcher.records.protocol import Dialled
from launcher.spec.address import LOCALHOST
from launcher.supervisor import environment
from launcher.text import duration, listing, plural, size

_LEAST_DISK = 10**9
_CLOCKS_APART_S = 1
_LONG_ROUND_TRIP_S = 0.01


class Problem(NamedTuple):
    text: str
    cure: str = ""
    is_fatal: bool = True  # A job would not run.


def of(results: Results, backend: Backend, to_send: int, keras: str | None) -> list[Problem]:
    """The problems, fatal ones first. `to_send` is the job's size in bytes, and `keras` our version."""
    found: list[Problem] = []
    for host in results.hosts.values():
        found += _of_software(host, results, backend, keras)
        found += _of_gpus(host)
        found += _of_resources(host, backend, to_send)
    found += [*_of_broken_links(results, backend), *_of_slow_links(results), *_of_attached(results, backend)]
    found += map(Problem, results.failures)
    scripted = [host for host in results.hosts.values() if any(task.run == "script" for task in host.tasks)]
    if unset := sorted({name for host in scripted if host.reserved for name in host.reserved.unset}):
        found.append(Problem(*environment.staying_behind(unset, backend.spec), is_fatal=False))
    return sorted(found, key=lambda problem: not problem.is_fatal)


def _of_software(
    host: HostResult, results: Results, backend: Backend, keras: str | None
) -> Iterator[Problem]:
    hello, spec = host.hello, backend.spec
    python = (hello and hello.python) or spec.host(host.name).python or "python3"

    def install(package: str, version: str | None) -> str:
        return installing.cure(backend, host.name, python, package, version or "")

    theirs = {"tf-launch": hello.version, "TensorFlow": hello.tensorflow} if hello else {}
    differing = [each for each, ours in results.versions.items() if theirs.get(each, ours) != ours]
    for package in differing:
        has = f"{package} {theirs[package]}" if theirs[package] else f"no {package}"
        ours = results.versions[package]
        yield Problem(f"{host.name} has {has}, and this machine has {ours}.", install(package, ours))
    if "tf-launch is not installed" in host.problem:
        yield Problem(
            f"{host.name} has no tf-launch in {python}. If another Python has it, set `python` in the spec.",
            install("tf-launch", results.versions["tf-launch"]),
        )
    elif host.problem and "tf-launch" not in differing:
        yield Problem(f"{host.name}: {host.problem}")
    if hello and hello.unguardable and not spec.expose:
        is_fatal = not results.is_on_loopback
        cure = f"{CURE}." if is_fatal else "Other users of this machine can reach them."
        yield Problem(f"{host.name} cannot close its ports: {hello.unguardable}.", cure, is_fatal)
    own = host.survey.versions.get("Keras") if host.survey else None
    if backend.needs_our_tensorflow and own and keras and own != keras:
        yield Problem(
            f"{host.name} has Keras {own}, and this machine has {keras}.", install("Keras", keras), False
        )


def _of_gpus(host: HostResult) -> Iterator[Problem]:
    if lacking := {name: each.problem for name, each in host.devices.items() if each.problem}:
        others = f" So it is for {plural(len(lacking) - 1, 'other task')} there." * (len(lacking) > 1)
        name, problem = next(iter(lacking.items()))
        yield Problem(f"{name} on {host.name}: {problem}{others}")
    elif host.hello and host.hello.gpus and not host.gpus:
        for each in [each for each in host.devices.values() if each.visible not in ("", "-1")][:1]:
            has = plural(len(host.hello.gpus), "GPU")
            yield Problem(f"{host.name} has {has}, and a job would use none: {each.why_none}", is_fatal=False)


def _of_resources(host: HostResult, backend: Backend, to_send: int) -> Iterator[Problem]:
    if not (host.hello and host.survey and host.reserved):
        return
    name, survey = host.name, host.survey
    jobs = [backend.spec.cluster[task.job] for task in host.tasks if task.job]
    if (memory := sum(job.memory or 0 for job in jobs)) > 1.01 * survey.memory:
        text = f"the tasks on {name} ask for {size(memory)} of memory, and it has {size(survey.memory)}."
        yield Problem(text, "Lower `memory`, or give it fewer tasks.", False)
    if (threads := sum(job.threads or 0 for job in jobs)) > host.hello.cores:
        text = (
            f"the tasks on {name} ask for {threads} threads, and it has {plural(host.hello.cores, 'core')}."
        )
        yield Problem(text, "Lower `threads`, or give it fewer tasks.", False)
    gets_copy = not is_shared(host) and any(task.run == "script" for task in host.tasks)
    if gets_copy and survey.free_disk < _LEAST_DISK + to_send:
        text = f"{name} has {size(survey.free_disk)} free, for {size(to_send)} of files and the job's output."
        yield Problem(text, "Free some in ~/.cache there, or set XDG_CACHE_HOME on that host.", False)
    if host.clock and abs(host.clock.offset_s) - host.clock.error_s > _CLOCKS_APART_S:
        way = "ahead of" if host.clock.offset_s > 0 else "behind"
        text = (
            f"the clock of {name} is {duration(1000 * abs(host.clock.offset_s))} {way} this machine's. "
            "Reports allow for that, but the times of files and logs do not."
        )
        yield Problem(text, "On whichever is wrong, run: sudo timedatectl set-ntp true", False)


def is_shared(host: HostResult) -> bool:
    return bool(host.reserved and "cwd" in host.reserved.shared) or host.name == LOCALHOST


def _of_broken_links(results: Results, backend: Backend) -> Iterator[Problem]:
    """One problem for each host and kind of fault, however many callers met it."""
    groups: dict[tuple[str, str], dict[str, Dialled]] = {}
    for (caller, name), link in results.links.items():
        if link.fault:
            groups.setdefault((name, link.fault), {})[caller] = link
    for (name, _), links in groups.items():
        yield _of_broken_link(results.hosts[name], links, backend.has_lasting_hosts)


def _of_broken_link(host: HostResult, links: dict[str, Dialled], is_lasting: bool) -> Problem:
    """The problem of an unreachable host. A pod (not `is_lasting`) has no settings of its own."""
    assert host.survey
    callers, link = listing(list(links), 4), next(iter(links.values()))
    own = sorted(host.survey.addresses, key=lambda address: ":" in address)  # IPv4 first
    elsewhere = f"put `hosts: {{{host.name}: {{address: {own[0] if own else 'ADDRESS'}}}}}` in the spec"
    target = f"{host.name} at {', '.join(link.addresses[:2])}, port {link.port}"
    match link.fault:
        case "unknown name":
            text = f"on {callers}, the name {host.address} does not resolve."
            return Problem(text, f"Add it to /etc/hosts there, or {elsewhere}.")
        case "loopback":
            text = (
                f"on {callers}, the name {host.address} resolves to the loopback address "
                f"{link.addresses[0]}, so calls for {host.name} never leave that host."
            )
            return Problem(text, f"Correct that line of /etc/hosts there, or {elsewhere}.")
        case "stranger":
            text = f"{callers} dialled {target}, and something else answered."
            return Problem(text, f"If that address is another machine's or a proxy's, {elsewhere}.")
        case "stalls":
            text = f"from {callers} to {host.name}, small packets arrive and large ones do not."
            return Problem(text, "Give both hosts and the network between them one MTU; `ip link` shows it.")
    symptoms = {"no answer": "there is no answer", "refused": "it is refused"}
    how = symptoms.get(link.fault or "", "there is no route")
    fixed = sorted({str(task.address.port) for task in host.tasks if task.address and task.address.port})
    has_free = any(task.address and not task.address.port for task in host.tasks)
    ports = ",".join([*fixed, *["{}:{}".format(*host.survey.free_ports)] * has_free])
    sources = ",".join(sorted({each.source for each in links.values() if each.source})) or "ADDRESS"
    cure = f"Have the firewall, security group or network policy pass TCP ports {ports} of {host.name}."
    if is_lasting:
        rule = f"-p tcp -s {sources} -m multiport --dports {ports} -j ACCEPT"
        cure += f" With iptables there: sudo iptables -I INPUT {rule}"
    if is_lasting and set(link.addresses).isdisjoint(own):
        cure = f"That address is none of its own, so first try this: {elsewhere}. {cure}"
    return Problem(f"{callers} cannot reach {target}: {how}, as behind a firewall.", cure)


def _of_slow_links(results: Results) -> Iterator[Problem]:
    links, slow = results.links, results.slow_links
    measured = [pair for pair, link in links.items() if link.bytes_per_s]

    def rate(some: list[Pair]) -> str:
        return f"{size(min(links[pair].bytes_per_s or 0 for pair in some))}/s"

    cure = "Compare `ethtool` and `tc qdisc` on both ends. If there is a faster network, set `address` to it."
    pace = "Every shared step waits for the slowest link."
    if slow and len(slow) == len(measured):
        yield Problem(f"every link is slow, down to {rate(slow)}. {pace}", cure, False)
        slow = []
    usual = f"where others carry {size(results.usual_rate)}/s. {pace}"
    while slow:
        name, count = Counter(host for pair in slow for host in pair).most_common(1)[0]
        own = [pair for pair in slow if name in pair]
        if len({host for pair in own for host in pair}) > 2:
            text = f"{count} links of {name} are slow, down to {rate(own)}, {usual}"
        else:
            way = "between {} and {}" if count == 2 else "from {} to {}"
            text = f"the link {way.format(*own[0])} is slow: {rate(own)}, {usual}"
        yield Problem(text, cure, False)
        slow = [pair for pair in slow if name not in pair]
    far = {pair: link.latency_s for pair, link in links.items() if (link.latency_s or 0) > _LONG_ROUND_TRIP_S}
    if far:
        pair = max(far, key=lambda each: far[each] or 0)
        text = f"the link from {pair[0]} to {pair[1]} is slow to answer: {duration(1000 * (far[pair] or 0))}."
        yield Problem(f"{text} A step pays that several times.", "Use hosts that stand in one place.", False)


def _of_attached(results: Results, backend: Backend) -> Iterator[Problem]:
    for task in backend.planned() if results.attached else ():
        wanted = (backend.spec.cluster[task.job].gpus or 0) if task.job else 0
        if (server := results.attached.get(task.name)) and server.gpus < wanted:
            text = f"{task.name} should have {plural(wanted, 'GPU')}, and its server has {server.gpus}."
            yield Problem(text, "Start it with `launch serve` and this spec, which says what is missing.")
