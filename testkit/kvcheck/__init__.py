"""Property-based tests for the memory caches of language-model engines.

Names are imported on first use, because pytest loads the plugin on every run.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvcheck import strategies as strategies
    from kvcheck.api import CheckFailed as CheckFailed
    from kvcheck.api import check as check
    from kvcheck.api import find_faults as find_faults
    from kvcheck.api import load_target as load_target
    from kvcheck.api import replay as replay
    from kvcheck.api import run_case as run_case
    from kvcheck.cases.case import Case as Case
    from kvcheck.cases.case import ContextOptions as ContextOptions
    from kvcheck.cases.case import ServerOptions as ServerOptions
    from kvcheck.cases.decode import Decode as Decode
    from kvcheck.cases.decode import Feed as Feed
    from kvcheck.cases.decode_variants import AbortedDecode as AbortedDecode
    from kvcheck.cases.decode_variants import UnplacedDecode as UnplacedDecode
    from kvcheck.cases.files import format_case as format_case
    from kvcheck.cases.files import load_case as load_case
    from kvcheck.cases.files import parse_case as parse_case
    from kvcheck.cases.files import save_case as save_case
    from kvcheck.cases.image import Image as Image
    from kvcheck.cases.operation import Extra as Extra
    from kvcheck.cases.ops import Clear as Clear
    from kvcheck.cases.ops import Load as Load
    from kvcheck.cases.ops import Op as Op
    from kvcheck.cases.ops import Relay as Relay
    from kvcheck.cases.ops import Save as Save
    from kvcheck.cases.ops import SeqAdd as SeqAdd
    from kvcheck.cases.ops import SeqCp as SeqCp
    from kvcheck.cases.ops import SeqDiv as SeqDiv
    from kvcheck.cases.ops import SeqKeep as SeqKeep
    from kvcheck.cases.ops import SeqRm as SeqRm
    from kvcheck.cases.outcome import Failure as Failure
    from kvcheck.cases.outcome import Kind as Kind
    from kvcheck.cases.outcome import Outcome as Outcome
    from kvcheck.cases.outcome import Status as Status
    from kvcheck.cases.outcome import Step as Step
    from kvcheck.cases.requests import Abort as Abort
    from kvcheck.cases.requests import EraseSlot as EraseSlot
    from kvcheck.cases.requests import Request as Request
    from kvcheck.cases.requests import Reset as Reset
    from kvcheck.cases.requests import RestoreSlot as RestoreSlot
    from kvcheck.cases.requests import SaveSlot as SaveSlot
    from kvcheck.cases.requests import Wait as Wait
    from kvcheck.checking.checker import Checker as Checker
    from kvcheck.checking.checker import StepFailed as StepFailed
    from kvcheck.errors import CaseError as CaseError
    from kvcheck.errors import Inconclusive as Inconclusive
    from kvcheck.errors import Unsupported as Unsupported
    from kvcheck.errors import UsageError as UsageError
    from kvcheck.explain.sensitivity import sensitivity as sensitivity
    from kvcheck.findings.finding import Finding as Finding
    from kvcheck.generate.machine import MemoryMachine as MemoryMachine
    from kvcheck.models.catalogue import AnyModel as AnyModel
    from kvcheck.models.tiny import tiny_model as tiny_model
    from kvcheck.oracle.contract import Duty as Duty
    from kvcheck.oracle.contract import Reason as Reason
    from kvcheck.oracle.contract import Verdict as Verdict
    from kvcheck.oracle.history import History as History
    from kvcheck.oracle.tolerance import Arithmetic as Arithmetic
    from kvcheck.search.results import Result as Result
    from kvcheck.strategies import case_strategy as case_strategy
    from kvcheck.targets.dense import dense_capabilities as dense_capabilities
    from kvcheck.targets.engine import EngineTarget as EngineTarget
    from kvcheck.targets.protocol import CannotShift as CannotShift
    from kvcheck.targets.protocol import Capabilities as Capabilities
    from kvcheck.targets.protocol import Rule as Rule
    from kvcheck.targets.protocol import Session as Session
    from kvcheck.targets.protocol import Target as Target
    from kvcheck.targets.serving.client import Declined as Declined
    from kvcheck.targets.serving.client import Died as Died
    from kvcheck.targets.serving.client import Query as Query
    from kvcheck.targets.serving.client import Server as Server
    from kvcheck.targets.serving.client import Stuck as Stuck
    from kvcheck.targets.serving.client import Token as Token
    from kvcheck.targets.serving.client import Update as Update
    from kvcheck.targets.serving.protocol import Features as Features
    from kvcheck.targets.serving.protocol import ServingTarget as ServingTarget
    from kvengine import Aborted as Aborted
    from kvengine import Refused as Refused

_EXPORTS = {
    "kvcheck.api": "CheckFailed check find_faults load_target replay run_case",
    "kvcheck.cases.case": "Case ContextOptions ServerOptions",
    "kvcheck.cases.decode": "Decode Feed",
    "kvcheck.cases.decode_variants": "AbortedDecode UnplacedDecode",
    "kvcheck.cases.image": "Image",
    "kvcheck.cases.files": "format_case load_case parse_case save_case",
    "kvcheck.cases.operation": "Extra",
    "kvcheck.cases.ops": "Clear Load Op Relay Save SeqAdd SeqCp SeqDiv SeqKeep SeqRm",
    "kvcheck.cases.outcome": "Failure Kind Outcome Status Step",
    "kvcheck.cases.requests": "Abort EraseSlot Request Reset RestoreSlot SaveSlot Wait",
    "kvcheck.checking.checker": "Checker StepFailed",
    "kvcheck.errors": "CaseError Inconclusive Unsupported UsageError",
    "kvcheck.explain.sensitivity": "sensitivity",
    "kvcheck.findings.finding": "Finding",
    "kvcheck.generate.machine": "MemoryMachine",
    "kvcheck.models.catalogue": "AnyModel",
    "kvcheck.models.tiny": "tiny_model",
    "kvcheck.oracle.contract": "Duty Reason Verdict",
    "kvcheck.oracle.history": "History",
    "kvcheck.oracle.tolerance": "Arithmetic",
    "kvcheck.search.results": "Result",
    "kvcheck.strategies": "case_strategy",
    "kvcheck.targets.dense": "dense_capabilities",
    "kvcheck.targets.engine": "EngineTarget",
    "kvcheck.targets.protocol": "CannotShift Capabilities Rule Session Target",
    "kvcheck.targets.serving.client": "Declined Died Query Server Stuck Token Update",
    "kvcheck.targets.serving.protocol": "Features ServingTarget",
    "kvengine": "Aborted Refused",
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names.split()}

if not TYPE_CHECKING:  # type checkers use the imports above, and so can catch a wrong name
    __all__ = list(_MODULES)

    def __getattr__(name: str) -> Any:
        if name == "strategies":
            return importlib.import_module("kvcheck.strategies")
        if name not in _MODULES:
            raise AttributeError(f"module 'kvcheck' has no attribute {name!r}")
        return getattr(importlib.import_module(_MODULES[name]), name)

    def __dir__() -> list[str]:
        return __all__
