"""What differs between releases is asked of the installed one: of its signatures, and of its runner's source."""

import ast
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import vllm


@functools.cache
def parameters(function: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def call(function: Callable[..., Any], /, **arguments: Any) -> Any:
    """With those of the arguments that it names."""
    return function(**{name: value for name, value in arguments.items() if name in parameters(function)})


@functools.cache
def source(pattern: str) -> str:
    """The text of vLLM's files, which need a device to be imported."""
    return "\n".join(path.read_text(encoding="utf-8") for path in Path(vllm.__file__).parent.glob(pattern))


def flushes_first(config: Any) -> bool:
    """Whether the runner waits for stores before it zeroes and copies blocks, and not just before the forward pass."""
    is_second = getattr(config, "use_v2_model_runner", True)  # a release with one runner has no such switch
    calls = _calls_of_a_step("v1/worker/gpu/model_runner.py" if is_second else "v1/worker/gpu_model_runner.py")
    return "handle_preemptions" in calls[: calls.index("update_requests" if is_second else "_update_states")]


@functools.cache
def _calls_of_a_step(runner: str) -> list[str]:
    """The methods that `execute_model` names, in order."""
    functions = (node for node in ast.walk(ast.parse(source(runner))) if isinstance(node, ast.FunctionDef))
    step = next(function for function in functions if function.name == "execute_model")
    methods = [node for node in ast.walk(step) if isinstance(node, ast.Attribute)]
    return [method.attr for method in sorted(methods, key=lambda method: method.lineno)]
