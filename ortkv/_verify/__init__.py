"""Checks a bundle against the original graph, on other inputs than it was compiled with."""

from ortkv._verify.report import Report
from ortkv._verify.run import prepare, verify

__all__ = ["Report", "prepare", "verify"]
