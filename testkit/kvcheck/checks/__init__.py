"""The contract, as named checks. Each file here that defines a `Check` is a clause, at both levels."""

import importlib
import pkgutil

from kvcheck.cases.outcome import Kind as Kind
from kvcheck.checks.check import Check

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

CHECKS = sorted(Check.__subclasses__(), key=lambda check: check.name)
