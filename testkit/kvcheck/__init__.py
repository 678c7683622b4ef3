"""Property-based tests for the memory caches of language-model engines.

Names are imported on first use, because pytest loads the plugin on every run.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvcheck import strategies as strategies
    from kvcheck.api import (
        CheckFailed as CheckFailed,
        check as check,
        find_faults as find_faults,
        load_target as load_target,
        replay as replay,
        run_case as run_case,
    )
    from kvcheck.cases.case import Case as Case, ContextOptions as ContextOptions, ServerOptions as ServerOptions
    from kvcheck.cases.decode import Decode as Decode, Feed as Feed
    from kvcheck.cases.decode_variants import AbortedDecode as AbortedDecode, UnplacedDecode as UnplacedDecode
    from kvcheck.cases.files import (
        format_case as format_case,
        load_case as load_case,
        parse_case as parse_case,
        save_case as save_case,
    )
    from kvcheck.cases.image import Image as Image
    from kvcheck.cases.operation import Extra as Extra
    from kvcheck.cases.ops import (
        Clear as Clear,
        Load as Load,
        Op as Op,
        Relay as Relay,
        Save as Save,
        SeqAdd as SeqAdd,
        SeqCp as SeqCp,
        SeqDiv as SeqDiv,
        SeqKeep as SeqKeep,
        SeqRm as SeqRm,
    )
    from kvcheck.cases.outcome import Failure as Failure, Outcome as Outcome, Status as Status, Step as Step
    from kvcheck.cases.requests import (
        Abort as Abort,
        EraseSlot as EraseSlot,
        Request as Request,
        Reset as Reset,
        RestoreSlot as RestoreSlot,
        SaveSlot as SaveSlot,
        Wait as Wait,
    )
    from kvcheck.checks import Kind as Kind
    from kvcheck.errors import (
        CaseError as CaseError,
        Inconclusive as Inconclusive,
        Unsupported as Unsupported,
        UsageError as UsageError,
    )
    from kvcheck.explain.sensitivity import sensitivity as sensitivity
    from kvcheck.findings.finding import Finding as Finding
    from kvcheck.models.adapter import tiny_adapter as tiny_adapter
    from kvcheck.models.building import AnyModel as AnyModel
    from kvcheck.models.tiny import tiny_model as tiny_model
    from kvcheck.oracle.contract import Duty as Duty, Reason as Reason, Ruling as Ruling
    from kvcheck.oracle.history import History as History
    from kvcheck.oracle.tolerance import Arithmetic as Arithmetic
    from kvcheck.properties.checker import Checker as Checker, StepFailed as StepFailed
    from kvcheck.properties.machine import MemoryMachine as MemoryMachine
    from kvcheck.protocols.client import (
        Declined as Declined,
        Died as Died,
        Query as Query,
        Server as Server,
        Stuck as Stuck,
        Token as Token,
        Update as Update,
    )
    from kvcheck.protocols.dense import dense_capabilities as dense_capabilities
    from kvcheck.protocols.memory import (
        CannotShift as CannotShift,
        Capabilities as Capabilities,
        Rule as Rule,
        Session as Session,
        Target as Target,
    )
    from kvcheck.protocols.serving import Features as Features, ServingTarget as ServingTarget
    from kvcheck.search.results import Result as Result, Verdict as Verdict
    from kvcheck.strategies import case_strategy as case_strategy
    from kvengine import Aborted as Aborted, Refused as Refused

_EXPORTS = {
    "kvcheck.api": "CheckFailed check find_faults load_target replay run_case",
    "kvcheck.cases.case": "Case ContextOptions ServerOptions",
    "kvcheck.cases.decode": "Decode Feed",
    "kvcheck.cases.decode_variants": "AbortedDecode UnplacedDecode",
    "kvcheck.cases.files": "format_case load_case parse_case save_case",
    "kvcheck.cases.image": "Image",
    "kvcheck.cases.operation": "Extra",
    "kvcheck.cases.ops": "Clear Load Op Relay Save SeqAdd SeqCp SeqDiv SeqKeep SeqRm",
    "kvcheck.cases.outcome": "Failure Outcome Status Step",
    "kvcheck.cases.requests": "Abort EraseSlot Request Reset RestoreSlot SaveSlot Wait",
    "kvcheck.checks": "Kind",
    "kvcheck.errors": "CaseError Inconclusive Unsupported UsageError",
    "kvcheck.explain.sensitivity": "sensitivity",
    "kvcheck.findings.finding": "Finding",
    "kvcheck.models.adapter": "tiny_adapter",
    "kvcheck.models.building": "AnyModel",
    "kvcheck.models.tiny": "tiny_model",
    "kvcheck.oracle.contract": "Duty Reason Ruling",
    "kvcheck.oracle.history": "History",
    "kvcheck.oracle.tolerance": "Arithmetic",
    "kvcheck.properties.checker": "Checker StepFailed",
    "kvcheck.properties.machine": "MemoryMachine",
    "kvcheck.protocols.client": "Declined Died Query Server Stuck Token Update",
    "kvcheck.protocols.dense": "dense_capabilities",
    "kvcheck.protocols.memory": "CannotShift Capabilities Rule Session Target",
    "kvcheck.protocols.serving": "Features ServingTarget",
    "kvcheck.search.results": "Result Verdict",
    "kvcheck.strategies": "case_strategy",
    "kvengine": "Aborted Refused",
    "kvcheck.targets.engine": "EngineTarget",  # to build a faulty target on, in a test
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
