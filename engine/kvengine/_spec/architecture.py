"""The interface of an architecture."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Generic, TypeVar

from kvengine._graph.builder import Graph, Tensor
from kvengine._spec.hparams import Format, HParams, Source
from kvengine._spec.memory import MemorySpec
from kvengine._spec.weights import Weight

P = TypeVar("P", bound=HParams)


class Architecture(ABC, Generic[P]):
    """The engine calls these methods when it loads a model or makes a context, never for a token."""

    name: ClassVar[str]
    """As GGUF's `general.architecture` spells it."""
    hf_type: ClassVar[str | None] = None
    """Hugging Face's `model_type`, if the architecture has that format."""
    hf_class: ClassVar[str | None] = None
    hf_defaults: ClassVar[Mapping[str, Any]] = {}
    """Keys that published configs leave to the defaults of their class."""
    llama_cpp_pins: ClassVar[Mapping[str, Any]] = {}
    """Hyperparameters that llama.cpp fixes, whatever the file says. With other values it computes another model."""
    llama_cpp_prefers: ClassVar[Mapping[str, Any]] = {}
    """Hyperparameters with which all its builds compute the same model. With other values, only some do."""
    gguf_names: ClassVar[Mapping[str, str]] = {}
    """Weights that are written to GGUF under another name than their own. They are read under either."""
    hparams: type[P]

    def load_hparams(self, source: Source) -> P:
        """From GGUF metadata, from a Hugging Face config, or from the tiny values and some overrides."""
        return self.hparams.read(source)

    @abstractmethod
    def load_tensors(self, hp: P) -> Iterable[Weight]:
        """Declare every weight."""

    @abstractmethod
    def create_memory(self, hp: P) -> MemorySpec:
        """Declare what each layer remembers."""

    @abstractmethod
    def build_graph(self, g: Graph, hp: P) -> Tensor:
        """From `g.tokens()` to the logits."""

    def implied_keys(self, hp: P, format: Format) -> Mapping[str, Any]:
        """Keys that follow from the hyperparameters. They are written to files, and a file may not contradict them."""
        return {}

    def courtesy_keys(self, hp: P, format: Format) -> Mapping[str, Any]:
        """Keys that some other engine insists on. They are written to files, and never read."""
        return {}

    def canonical(self, hp: P) -> tuple["Architecture[Any]", HParams]:
        """If some format stores this model as another architecture: that one, so that both take the same states."""
        return self, hp

    def file_keys(self, hp: P, format: Format) -> dict[str, Any]:
        return {**self.courtesy_keys(hp, format), **hp.write(format), **self.implied_keys(hp, format)}
