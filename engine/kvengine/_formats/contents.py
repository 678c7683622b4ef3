"""What passes between a model and its file, in either format."""

from collections.abc import Callable
from typing import Any, NamedTuple

from kvengine._backends.base import HostArray
from kvengine._spec.architecture import Architecture
from kvengine._spec.hparams import HParams
from kvengine._spec.weights import Weight


class Contents(NamedTuple):
    architecture: Architecture[Any]
    hparams: HParams
    values: Callable[[Weight], HostArray]
