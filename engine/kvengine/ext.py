"""The extension API: all that an architecture, an op, a memory or a backend is written with."""

from kvengine._backends import get_backend
from kvengine._backends.base import ALIGNMENT, Array, Backend, HostArray, Shape, to_backend
from kvengine._backends.cuda import DeviceBackend
from kvengine._backends.fused import fused
from kvengine._backends.simulated import SIMULATED_FUNCTIONS, SIMULATED_METHODS, simulated_backend
from kvengine._blocks.attention import OUTPUT_GAIN, AttentionParams, SelfAttention, fused_by_head, paired_in_gguf
from kvengine._blocks.axes import AxesParams
from kvengine._blocks.basic import TRANSPOSED, Apply, LayerNorm, Linear, RMSNorm, Scale, Softcap
from kvengine._blocks.block import Block, Chain, Name, Residual, Sum
from kvengine._blocks.classic import ClassicDecoder, ClassicParams
from kvengine._blocks.decoder import Decoder
from kvengine._blocks.delta_rule import DELTA
from kvengine._blocks.experts import EXPERT_BY_EXPERT, BalancedExperts, ExpertParams, Experts
from kvengine._blocks.feed_forward import MLP, GatedMLP
from kvengine._blocks.latent import LatentAttention, LatentParams
from kvengine._blocks.mamba import MambaMixer, MambaParams, dt_rank_under
from kvengine._blocks.mamba2 import NO_STEP_LIMIT, Mamba2Mixer, Mamba2Params, WideMamba2Params
from kvengine._blocks.patterns import HybridParams, WindowParams, attention_among, period_under
from kvengine._blocks.rotary import RopeParams, hf_rope_value, hf_scaling_key
from kvengine._blocks.rotary_variants import LlamaRopeParams, PartialRopeParams, TwoRopeParams
from kvengine._blocks.state_space import LOG_RATE, CausalConv
from kvengine._errors import ModelError, unknown
from kvengine._formats.atomic import staged
from kvengine._formats.gguf_header import GgufHeader, read_gguf_header
from kvengine._formats.gguf_writer import DTYPES, gguf_writer
from kvengine._formats.hf_config import read_hf_config
from kvengine._formats.tensor_files import write_tensors
from kvengine._formats.tokenizer_files import add_to_folder, add_to_gguf
from kvengine._graph.builder import Graph, Tensor
from kvengine._graph.node import TOKENS
from kvengine._graph.ops import Op, Recurrence
from kvengine._graph.recorder import Recorder
from kvengine._graph.storage import Storage, allocate, bytes_needed
from kvengine._memory.compose import standard_parts
from kvengine._memory.part import AttentionPart, Draft, MemoryPart, MemorySetup, RecurrentPart, Run, SparsePart
from kvengine._spec.architecture import Architecture
from kvengine._spec.hparams import Codec, Format, HParams, Source, amend, hparam, null_for_zero
from kvengine._spec.memory import AttentionSpec, IndexerSpec, MemoryKind, MemorySpec, Rope, StateSpec, Window
from kvengine._spec.registry import architectures, find_architecture, folded_name, register
from kvengine._spec.tokenizer import Tokenizer, byte_spellings
from kvengine._spec.weights import Role, Transform, Weight

__all__ = [
    "ALIGNMENT",
    "DELTA",
    "DTYPES",
    "EXPERT_BY_EXPERT",
    "LOG_RATE",
    "MLP",
    "NO_STEP_LIMIT",
    "OUTPUT_GAIN",
    "SIMULATED_FUNCTIONS",
    "SIMULATED_METHODS",
    "TOKENS",
    "TRANSPOSED",
    "Apply",
    "Architecture",
    "Array",
    "AttentionParams",
    "AttentionPart",
    "AttentionSpec",
    "AxesParams",
    "Backend",
    "BalancedExperts",
    "Block",
    "CausalConv",
    "Chain",
    "ClassicDecoder",
    "ClassicParams",
    "Codec",
    "Decoder",
    "DeviceBackend",
    "Draft",
    "ExpertParams",
    "Experts",
    "Format",
    "GatedMLP",
    "GgufHeader",
    "Graph",
    "HParams",
    "HostArray",
    "HybridParams",
    "IndexerSpec",
    "LatentAttention",
    "LatentParams",
    "LayerNorm",
    "Linear",
    "LlamaRopeParams",
    "Mamba2Mixer",
    "Mamba2Params",
    "MambaMixer",
    "MambaParams",
    "MemoryKind",
    "MemoryPart",
    "MemorySetup",
    "MemorySpec",
    "ModelError",
    "Name",
    "Op",
    "PartialRopeParams",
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
    "SparsePart",
    "StateSpec",
    "Storage",
    "Sum",
    "Tensor",
    "Tokenizer",
    "Transform",
    "TwoRopeParams",
    "Weight",
    "WideMamba2Params",
    "Window",
    "WindowParams",
    "add_to_folder",
    "add_to_gguf",
    "allocate",
    "amend",
    "architectures",
    "attention_among",
    "byte_spellings",
    "bytes_needed",
    "dt_rank_under",
    "find_architecture",
    "folded_name",
    "fused",
    "fused_by_head",
    "get_backend",
    "gguf_writer",
    "hf_rope_value",
    "hf_scaling_key",
    "hparam",
    "null_for_zero",
    "paired_in_gguf",
    "period_under",
    "read_gguf_header",
    "read_hf_config",
    "register",
    "simulated_backend",
    "staged",
    "standard_parts",
    "to_backend",
    "unknown",
    "write_tensors",
]
