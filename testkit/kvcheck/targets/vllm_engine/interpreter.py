"""Triton's interpreter, made to do as compiled kernels do, and to do it sooner. SGLang's target uses it too."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Mapping
from typing import Any

import numpy as np


@functools.cache
def adjust_the_interpreter() -> None:
    from triton import language
    from triton.runtime import Autotuner, interpreter

    _do_as_a_card_does(language, interpreter)
    _patch_the_language_once(interpreter)
    _remember_types(language, interpreter)
    Autotuner.prune_configs = lambda tuner, keywords: [_quickest(tuner, keywords)]
    Autotuner._bench = lambda *_, **__: 0


def _do_as_a_card_does(language: Any, interpreter: Any) -> None:
    """It ignores overflow and NaN, spreads a bool as a bool, and gives a grid's function the caller's own arguments."""
    builder = interpreter.interpreter_builder
    run, splat = interpreter.InterpretedFunction.run, builder.create_splat

    def run_on_a_grid(self: Any, *arguments: Any, grid: Any, **keywords: Any) -> Any:
        if callable(grid):
            defaults = {name: each.default for name, each in inspect.signature(self.fn).parameters.items()}
            grid = grid(defaults | dict(zip(self.arg_names, arguments, strict=False)) | keywords)
        with np.errstate(all="ignore"):
            return run(self, *arguments, grid=grid, **keywords)

    def typed_splat(shape: Any, scalar: Any) -> Any:
        is_bool = scalar.data.dtype == bool
        return splat(shape, interpreter.TensorHandle(scalar.data, language.int1) if is_bool else scalar)

    interpreter.InterpretedFunction.run, builder.create_splat = run_on_a_grid, typed_splat
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def _patch_the_language_once(interpreter: Any) -> None:
    """To do that at each call, and undo it, would take most of the time."""
    patch, patched = interpreter._patch_lang, set()

    def patch_for_good(kernel: Any) -> Any:
        if kernel.__module__ not in patched:
            patched.add(kernel.__module__)
            patch(kernel)
        return interpreter._LangPatchScope()

    interpreter._patch_lang = patch_for_good


def _remember_types(language: Any, interpreter: Any) -> None:
    """Each operation would work out the types and shapes of its tensors again, which takes longer than its sums."""
    numpy_type, make_block, make_tensor = (
        interpreter._get_np_dtype,
        language.block_type.__init__,
        language.tensor.__init__,
    )
    numpy_types: dict[str, Any] = {}
    blocks: dict[tuple[Any, ...], dict[str, Any]] = {}
    tensors: dict[str, dict[str, Any]] = {}

    def known_numpy_type(type: Any) -> Any:
        if type.name not in numpy_types:
            numpy_types[type.name] = numpy_type(type)
        return numpy_types[type.name]

    def known_block(self: Any, element_ty: Any, shape: Any) -> None:
        if (key := (element_ty.name, *shape)) not in blocks:
            make_block(self, element_ty, shape)
            blocks[key] = dict(vars(self))
        vars(self).update(blocks[key])

    def known_tensor(self: Any, handle: Any, type: Any) -> None:
        if type.name not in tensors:
            make_tensor(self, None, type)
            tensors[type.name] = dict(vars(self))
        vars(self).update(tensors[type.name], handle=handle)

    interpreter._get_np_dtype = known_numpy_type
    language.block_type.__init__, language.tensor.__init__ = known_block, known_tensor


def _quickest(tuner: Any, keywords: Mapping[str, Any]) -> Any:
    """Of the tilings that a card would time: that with the fewest programs, and then the smallest tiles."""

    def cost(config: Any) -> tuple[int, int]:
        grid = keywords["grid"]
        sizes = grid({**tuner.nargs, **keywords, **config.kwargs}) if callable(grid) else grid
        return math.prod(sizes), math.prod(config.kwargs.values())

    return min(tuner.configs, key=cost)
