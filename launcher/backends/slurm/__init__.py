"""Agents through srun, in the allocation that we are in or in one that we ask for."""

import shlex

from msgspec.structs import replace

from launcher import plan
from launcher.backends.base import Waiter
from launcher.backends.remote import RemoteBackend
from launcher.backends.slurm import allocation, dealing, enclosing, request
from launcher.backends.slurm.commands import SlurmJob, srun
from launcher.backends.slurm.queueing import Salloc
from launcher.plan import Task
from launcher.records.protocol import Hello
from launcher.spec import Address, Job, Spec
from launcher.spec.address import LOCALHOST
from launcher.text import listing


class SlurmBackend(RemoteBackend):
    signals_every_process = True
    counted_tasks_run_on = "a Slurm node"

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self._job: SlurmJob | None = None
        self._nodes: dict[str, allocation.Node] = {}
        self._gpus_as_total = False
        self._salloc: Salloc | None = None

    def request(self) -> str:
        return f"Outside an allocation, it asks for: {shlex.join(['salloc', *request.options(self.spec)])}"

    def allocate(self, planned: list[Task], waiter: Waiter) -> list[Task]:
        step = None
        if job := enclosing.job():
            step = enclosing.step(job)
        else:
            self._salloc = Salloc(self.spec)
            if not (job := self._salloc.wait(waiter.keep_waiting)):
                return planned
        self._job, self._nodes = job, allocation.nodes_of(job)
        # The job's other nodes may be those of another `srun launch`.
        ours = {name: self._nodes[name] for name in step.nodes} if step and step.tasks > 1 else self._nodes
        waiter.keep_waiting(f"{job} has {listing(list(ours))}")
        self._gpus_as_total = allocation.needs_gpus_as_total(job, self._nodes)
        has_script = any(task.run == "script" for task in planned)
        return plan.tasks(self.spec, dealing.deal(self.spec, ours), has_script)

    def revisit(self, machines: list[str], waiter: Waiter) -> None:
        wanted = self.spec.slurm
        nodes = wanted.nodes if wanted.flags else len(machines)  # Flags may count on all the nodes.
        wanted = replace(wanted, nodes=nodes, flags=(*wanted.flags, f"--nodelist={','.join(machines)}"))
        self.spec = replace(self.spec, cluster={"worker": Job(len(machines))}, slurm=wanted)
        super().revisit(machines, waiter)

    def task_env(self, task: Task, planned: list[Task]) -> dict[str, str]:
        """The rank variables of a plain srun, for scripts that choose a seed or a file by their rank."""
        if task.machine == LOCALHOST:
            return {}
        ranked = [each for each in planned if each.job]
        machines = list(dict.fromkeys(each.machine for each in ranked))
        numbers = {
            "PROCID": ranked.index(task),
            "LOCALID": [each for each in ranked if each.machine == task.machine].index(task),
            "NODEID": machines.index(task.machine),
            "NNODES": len(machines),
            "NTASKS": len(ranked),
            "NPROCS": len(ranked),
        }
        return {f"SLURM_{name}": str(number) for name, number in numbers.items()}

    def release(self) -> None:
        if self._salloc:
            self._salloc.release()

    def _on_host(self, machine: str, command: list[str]) -> list[str]:
        """An srun of one agent. It runs all the node's tasks, so it gets all that the job has there."""
        assert self._job
        gres = node.step_options(self._gpus_as_total) if (node := self._nodes.get(machine)) else []
        return srun(self._job, [machine], ["--whole", *gres], command)

    def _remote_name(self, name: str, host: Hello) -> str:
        """The node's address, since a NodeName need not be a host name."""
        address = self._nodes[name].address if name in self._nodes else name
        return host.hostname if Address(address).is_loopback else address
