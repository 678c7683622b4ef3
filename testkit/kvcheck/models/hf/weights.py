"""Giving a torch model the weights that make cache faults visible. Each one's role is told from its module and name."""

import math
import re
from typing import Any

import numpy as np

from kvcheck.models.tokenizer import favour_ascii
from kvcheck.models.weights import random_values
from kvengine.ext import OUTPUT_GAIN, HostArray, Role, Weight


def fill(model: Any, seed: int) -> None:
    import torch

    head = getattr(model.get_output_embeddings(), "weight", None)
    tables = {id(module.weight): module for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    for name, parameter in model.named_parameters():
        module = tables.get(id(parameter)) or model.get_submodule(name.rpartition(".")[0])  # a head may share a table
        values = _values(name, module, parameter.detach().numpy(), seed)
        parameter.data = torch.from_numpy(np.array(favour_ascii(values) if parameter is head else values, np.float32))


def _values(name: str, module: Any, initial: HostArray, seed: int) -> HostArray:
    def drawn(role: Role, gain: float = 1.0, shape: tuple[int, ...] = initial.shape) -> HostArray:
        return random_values(Weight(name, shape, role, gain=gain), seed).reshape(initial.shape)

    own_name, kind = name.rpartition(".")[2], type(module).__name__
    if own_name in ("A_log", "time_decay"):  # the logarithm of a rate
        return np.log(-drawn(Role.DECAY))
    if own_name == "recurrent_param":  # eight times its softplus is a rate
        return np.log(-drawn(Role.DECAY) / 4)
    if name.endswith("fgate_preact.bias"):  # its sigmoid is what a state keeps
        return -np.log(-drawn(Role.DECAY))
    if own_name == "weight" and hasattr(module, "num_embeddings"):
        return drawn(Role.EMBEDDING, 1 / float(getattr(module, "embed_scale", None) or 1))
    if sum(size > 1 for size in initial.shape) > 1 and "Norm" not in kind:
        fan_in = initial.shape[0] if kind == "Conv1D" else initial.shape[-1]
        fan_in = math.prod(initial.shape[1:]) if hasattr(module, "kernel_size") else fan_in
        gain = OUTPUT_GAIN if re.search(r"\.(o|out)_proj\.", name) else 1.0
        return drawn(Role.PROJECTION, gain, (initial.size // fan_in, fan_in))
    if "bias" in own_name:
        return drawn(Role.BIAS)
    constant = initial.size and initial.min() == initial.max()
    if "Norm" in kind and constant:  # some norms add one to their weight
        return drawn(Role.BIAS) + initial
    return drawn(Role.NORM, float(initial.max()) if constant and initial.max() > 0.01 else 0.5)
