"""The extension API: all that an architecture, an op, a memory or a backend is written with."""

from kvengine._backends import get_backend
from kvengine._backends.base import ALIGNMENT, Array, Backend, HostArray, Shape, to_backend
from kvengine._backends.cuda import DeviceBackend
from kvengine._backends.simulated import SIMULATED_FUNCTIONS, SIMULATED_METHODS, simulated_backend
from kvengine._blocks.attention import OUTPUT_GAIN, AttentionParams, SelfAttention, paired_in_gguf
from kvengine._blocks.basic import Linear, RMSNorm, Scale, Softcap
from kvengine._blocks.block import Block, Chain, Name, Residual, Sum
from kvengine._blocks.decoder import Decoder
from kvengine._blocks.feed_forward import Experts, GatedMLP
from kvengine._blocks.rotary import RopeParams
from kvengine._blocks.state_space import CausalConv, Mamba2Mixer
from kvengine._errors import ModelError, unknown
from kvengine._formats.atomic import staged
from kvengine._formats.tokenizer_files import add_to_folder, add_to_gguf
from kvengine._graph.builder import Graph, Tensor
from kvengine._graph.node import TOKENS
from kvengine._graph.ops import Op, Recurrence
from kvengine._graph.recorder import Recorder
from kvengine._graph.storage import Storage, allocate, bytes_needed
from kvengine._memory.compose import standard_parts
from kvengine._memory.part import AttentionPart, Draft, MemoryPart, MemorySetup, RecurrentPart, Run
from kvengine._spec.architecture import Architecture
from kvengine._spec.hparams import Codec, Format, HParams, Source, hparam
from kvengine._spec.memory import AttentionSpec, MemoryKind, MemorySpec, Rope, StateSpec, Window
from kvengine._spec.registry import architectures, find_architecture, register
from kvengine._spec.tokenizer import Tokenizer
from kvengine._spec.weights import Role, Transform, Weight

__all__ = [
    "ALIGNMENT",
    "OUTPUT_GAIN",
    "SIMULATED_FUNCTIONS",
    "SIMULATED_METHODS",
    "TOKENS",
    "Architecture",
    "Array",
    "AttentionParams",
    "AttentionPart",
    "AttentionSpec",
    "Backend",
    "Block",
    "CausalConv",
    "Chain",
    "Codec",
    "Decoder",
    "DeviceBackend",
    "Draft",
    "Experts",
    "Format",
    "GatedMLP",
    "Graph",
    "HParams",
    "HostArray",
    "Linear",
    "Mamba2Mixer",
    "MemoryKind",
    "MemoryPart",
    "MemorySetup",
    "MemorySpec",
    "ModelError",
    "Name",
    "Op",
    "RMSNorm",
    "Recorder",
    "Recurrence",
    "RecurrentPart",
    "Residual",
    "Role",
    "Rope",
    "RopeParams",
    "Run",
    "Scale",
    "SelfAttention",
    "Shape",
    "Softcap",
    "Source",
    "StateSpec",
    "Storage",
    "Sum",
    "Tensor",
    "Tokenizer",
    "Transform",
    "Weight",
    "Window",
    "add_to_folder",
    "add_to_gguf",
    "allocate",
    "architectures",
    "bytes_needed",
    "find_architecture",
    "get_backend",
    "hparam",
    "paired_in_gguf",
    "register",
    "simulated_backend",
    "staged",
    "standard_parts",
    "to_backend",
    "unknown",
]
