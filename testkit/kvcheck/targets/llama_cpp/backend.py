"""What `--backend` means for a build: its devices, where a case's layers go, and where its cache came to lie."""

import os
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvcheck import AnyModel, Unsupported, UsageError
from kvcheck.ext import Options
from kvcheck.ext.llama_cpp import SPLIT_MODES, Build, Device, devices_in, header_code, switches_in
from kvcheck.targets.llama_cpp import rpc

PLACING = ("n_gpu_layers", "split_mode", "kv_offload")
"""The options that say where things go. On the CPU they change nothing, so that any case can be replayed there."""
_ALL_LAYERS = 999
_RPC_DEVICES = tuple(Device(f"RPC{i}", "rpc", "a server on loopback") for i in range(2))
_CHOOSE_A_DEVICE = r"GGML_(?!NO_BACKTRACE)\w+|VK_DRIVER_FILES|VK_ICD_FILENAMES|\w+_VISIBLE_DEVICES"


@dataclass(frozen=True)
class Placement:
    """As `llama_model_params` has it. The default is the CPU."""

    devices: tuple[str, ...] = ()
    n_gpu_layers: int = 0
    split_mode: str = "none"
    tensor_split: tuple[int, ...] = ()


@dataclass(frozen=True)
class Backend:
    build: Build
    name: str
    """A backend's, for all its devices, or one device's. In small letters."""
    switch: str | None = None
    """An environment variable to set."""

    def choices(self) -> list[str]:
        """What the name may be."""
        found = self._all_devices()
        return ["cpu", *dict.fromkeys(device.backend for device in found), *(device.name for device in found)]

    @property
    def devices(self) -> list[Device]:
        if self.name == "cpu":
            return []
        if chosen := [each for each in self._all_devices() if self.name in (each.backend, each.name.lower())]:
            return chosen
        raise UsageError(f"unknown backend {self.name!r}; here {self.build.library} has {', '.join(self.choices())}")

    @property
    def is_rpc(self) -> bool:
        return self.name.startswith("rpc")

    @property
    def rpc_server(self) -> Path | None:
        return self.build.program("ggml-rpc-server") or self.build.program("rpc-server")

    def switches(self) -> list[str]:
        """Those that are not set already."""
        names = switches_in(self.build, self.devices[0].backend) if self.devices else ()
        return [name for name in names if name not in os.environ]

    def menu(self, model: AnyModel) -> Mapping[str, Sequence[Any]]:
        """The placements to draw."""
        if not self.devices:
            return {}
        code = header_code(self.build.header)
        splits = [mode for mode in SPLIT_MODES[1:] if f"LLAMA_SPLIT_MODE_{mode.upper()}" in code]
        return {
            "n_gpu_layers": (None, None, None, _n_layer(model) // 2 + 1),  # the output counts as a layer
            "kv_offload": (True,) * 7 + (False,),
            "split_mode": ("none",) * 7 + ("layer", *splits) if len(self.devices) > 1 else ("none",),
        }

    def lacks(self) -> list[str]:
        return ["split_mode (there is one device)"] if len(self.devices) == 1 else []

    def placement(self, model: AnyModel, options: Options) -> Placement:
        names, split_mode = tuple(device.name for device in self.devices), options.get("split_mode") or "none"
        if not names:
            return Placement()
        n_gpu_layers = _ALL_LAYERS if options.get("n_gpu_layers") is None else options["n_gpu_layers"]
        if split_mode == "none":
            return Placement(names[:1], n_gpu_layers)
        if split_mode not in self.menu(model)["split_mode"]:
            raise Unsupported(f"split_mode={split_mode} needs two devices, and a build that has it")
        # An even split would leave the second device of a shallow model only the output, and no cache.
        n_offloaded = min(n_gpu_layers, _n_layer(model) + 1)
        first = max((n_offloaded - 1) // 2, 1)
        shares = (first, max(n_offloaded - first, 1)) if split_mode == "layer" else (1, 1)
        return Placement(names[:2], n_gpu_layers, split_mode, shares)

    def cache_on(self, log: str, placement: Placement, options: Options) -> tuple[str, ...]:
        """The devices that hold a context's cache, by llama.cpp's own log of the buffers that it has made."""
        buffers = re.findall(r"(\S+) +(?:KV|RS|DSV4 \w+ state) buffer size", log)
        by_address = {address: name for name, address in re.findall(r"using device (\S+) \((\S+)\)", log)}
        places: set[str] = set()
        for buffer in buffers:
            if buffer.startswith("Meta"):  # one device that stands for several
                places.update(placement.devices)
            elif "[" in buffer:
                places.add(by_address.get(buffer.partition("[")[2].rstrip("]"), "RPC"))
            else:
                places.add("CPU" if re.search("^CPU|_Host$", buffer) else buffer.partition("_")[0])
        is_due = placement.n_gpu_layers == _ALL_LAYERS and options.get("kv_offload") is not False
        if is_due and places == {"CPU"}:
            raise UsageError(f"llama.cpp was asked for {placement.devices[0]}, and put the whole cache on the CPU")
        return tuple(sorted(places)) or ("a device that the log does not name",)

    def command(self, *program: str, rpc_script: Sequence[str]) -> list[str]:
        """What runs a program with these devices. `rpc_script` is what runs `rpc.py`."""
        names = [name for name in os.environ if self.devices and re.fullmatch(_CHOOSE_A_DEVICE, name)]
        settings = [f"{name}={os.environ[name]}" for name in names] + ([f"{self.switch}=1"] if self.switch else [])
        servers = [*rpc_script, str(self.rpc_server)] if self.is_rpc else []
        return [*(["env", *settings] if settings else []), *servers, *program]

    def reproducers_command(self, program: str, folder: Path) -> list[str]:
        """The same, in a reproducer's folder."""
        if self.is_rpc:
            shutil.copy(rpc.__file__, folder)
        return self.command(program, rpc_script=("python", "rpc.py"))

    def _all_devices(self) -> list[Device]:
        return [*devices_in(self.build), *(_RPC_DEVICES if self.rpc_server else ())]


def _n_layer(model: AnyModel) -> int:
    spec = model.memory_spec
    return 1 + max([0, *(each.layer for each in spec.attention), *(each.layer for each in spec.states)])
