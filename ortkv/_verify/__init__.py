"""Checks a bundle against the original graph, on other inputs than it was compiled with."""

from ortkv._verify.check import verify
from ortkv._verify.report import Report

__all__ = ["Report", "verify"]
