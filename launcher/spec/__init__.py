"""YAML to a validated, frozen Spec."""

from launcher.spec.address import Address
from launcher.spec.model import Host, Job, Slurm, Spec
from launcher.spec.reader import load, parse

__all__ = ["Address", "Host", "Job", "Slurm", "Spec", "load", "parse"]
