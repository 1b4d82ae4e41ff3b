"""YAML to a validated, frozen Spec."""

from launcher.spec.address import Address
from launcher.spec.model import Host, Job, Slurm, Spec
from launcher.spec.reader import load, parse

SUFFIXES = (".yaml", ".yml", ".json")

__all__ = ["SUFFIXES", "Address", "Host", "Job", "Slurm", "Spec", "load", "parse"]
