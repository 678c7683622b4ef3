"""For a Python library whose caches are dense arrays, such as transformers and mlx-lm.

A session drives the library by writing lines of Python and running them, so a reproducer is the very program that
failed, and cannot drift from the adapter.
"""

from kvcheck.ext.scripted.cache import Cache, Row
from kvcheck.ext.scripted.caller import CHECK_ANSWER, Caller, Kept
from kvcheck.ext.scripted.program import Dialect, Program
from kvcheck.ext.scripted.rules import LIMITS, OPS, PRECONDITIONS, rewinds_lossy_cache
from kvcheck.ext.scripted.session import ScriptedSession
from kvcheck.ext.scripted.target import MOST_MODELS, PythonLibrary, ScriptedTarget, load
from kvcheck.models.hf.mlx_folder import adapt_folder
from kvcheck.oracle.tolerance import ROUNDING, relative_errors

__all__ = [
    "CHECK_ANSWER",
    "LIMITS",
    "MOST_MODELS",
    "OPS",
    "PRECONDITIONS",
    "ROUNDING",
    "Cache",
    "Caller",
    "Dialect",
    "Kept",
    "Program",
    "PythonLibrary",
    "Row",
    "ScriptedSession",
    "ScriptedTarget",
    "adapt_folder",
    "load",
    "relative_errors",
    "rewinds_lossy_cache",
]
