"""Hyperparameters: one declaration gives the tiny value, the checks, and the spelling in each file format."""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self, TypeAlias, TypeVar

from kvengine._backends.base import Shape
from kvengine._errors import ModelError, unknown

Format: TypeAlias = Literal["gguf", "hf"]
T = TypeVar("T")

REQUIRED: Any = object()


@dataclass(frozen=True)
class Source:
    """Where hyperparameters come from. With no format, `values` overrides the tiny values by field name."""

    values: Mapping[str, Any]
    """GGUF keys lose their architecture prefix; nested Hugging Face keys are joined with dots."""
    format: Format | None = None
    tensors: Mapping[str, Shape] = field(default_factory=dict)
    """A folder's tensors are also listed without their leading `model.`, which checkpoints spell in many ways."""


@dataclass(frozen=True)
class Codec:
    """A hyperparameter that a format does not store under one key."""

    read: Callable[[Source], Any]
    """May raise `KeyError` or return None where the file does not say."""
    write: Callable[[Any], Mapping[str, Any]] = lambda hparams: {}


def null_for_zero(key: str, name: str) -> Codec:
    """For the field `name`, where 0 means none and config.json says null."""
    return Codec(lambda file: file.values[key], lambda hp: {key: getattr(hp, name) or None})


Spelling: TypeAlias = str | tuple[str, ...] | Codec | None
"""A key; several keys, of which the first is written; a codec; or None where the format has no such key."""


@dataclass(frozen=True)
class _Declaration:
    gguf: Spelling
    hf: Spelling
    absent: Any
    low: float
    high: float
    choices: Sequence[str]
    draws: Sequence[Any]


def hparam(
    tiny: T,
    *,
    gguf: Spelling = None,
    hf: Spelling = None,
    absent: T | Callable[[Mapping[str, Any]], T] = REQUIRED,
    low: float | None = None,
    high: float | None = None,
    choices: Sequence[str] = (),
    draws: Sequence[T] = (),
) -> T:
    """Declare a field of `HParams`.

    `tiny` is the smallest meaningful value, and sets the type; an empty tuple holds floats.
    `absent` is what a file without the key means, or a
    function of the fields before it. Numbers must be positive unless `low` says otherwise. `draws` are other
    values for the fuzzer to try.
    """
    is_float = isinstance(tiny, float)
    low = low if low is not None else 1e-30 if is_float else 1
    high = high if high is not None else 1e30 if is_float else 2**24
    declaration = _Declaration(gguf, hf, absent, low, high, choices, draws)
    return field(default=tiny, metadata={"hparam": declaration})


def amend(parent: "type[HParams]", name: str, tiny: Any = None, **changes: Any) -> Any:
    """Declare an inherited field again, with another tiny value or other keywords of `hparam`."""
    inherited = next(f for f in dataclasses.fields(parent) if f.name == name)
    declaration = dataclasses.replace(inherited.metadata["hparam"], **changes)
    return field(default=inherited.default if tiny is None else tiny, metadata={"hparam": declaration})


def _hf_tied(file: Source) -> Any:
    """Older configs leave the key out where it has the default of their class."""
    tied = file.values.get("tie_word_embeddings")
    return "lm_head.weight" not in file.tensors if tied is None else tied


@dataclass(frozen=True)
class HParams:
    """What every architecture has. Subclass it, as a frozen dataclass, to add more."""

    n_vocab: int = hparam(
        288,  # the bytes and a few special tokens, in whole quantisation blocks
        gguf=Codec(lambda file: file.tensors["token_embd.weight"][0], lambda hp: {"vocab_size": hp.n_vocab}),
        hf="vocab_size",
        low=2,
    )
    n_embd: int = hparam(64, gguf="embedding_length", hf="hidden_size")
    n_layer: int = hparam(2, gguf="block_count", hf="num_hidden_layers", high=1024)
    n_ctx_train: int = hparam(4096, gguf="context_length", hf="max_position_embeddings", absent=2**20, high=2**31 - 1)
    eps: float = hparam(1e-5, gguf="attention.layer_norm_rms_epsilon", hf="rms_norm_eps")
    tied: bool = hparam(
        False,
        gguf=Codec(lambda file: "output.weight" not in file.tensors),
        hf=Codec(_hf_tied, lambda hp: {"tie_word_embeddings": hp.tied}),
    )

    def __post_init__(self) -> None:
        for name, tiny, declaration in self._declared():
            object.__setattr__(self, name, _checked(name, getattr(self, name), tiny, declaration))
        self.check()

    def check(self) -> None:
        """Raise `ModelError` if the values do not fit together. An override calls `super().check()`."""

    def require_multiple(self, name: str, of: str | int) -> None:
        divisor, label = (of, of) if isinstance(of, int) else (getattr(self, of), f"{of} ({getattr(self, of)})")
        if getattr(self, name) % divisor:
            raise ModelError(f"{name} ({getattr(self, name)}) must be a multiple of {label}")

    def require(self, name: str, value: object, reason: str) -> None:
        if getattr(self, name) != value:
            raise ModelError(f"{name} must be {value}, not {getattr(self, name)}: {reason}")

    def require_layers(self, name: str) -> None:
        if max(getattr(self, name), default=0) >= self.n_layer:
            raise ModelError(f"{name} {list(getattr(self, name))} must name layers below n_layer ({self.n_layer})")

    @classmethod
    def following(cls, values: Mapping[str, Any], given: Collection[str]) -> dict[str, Any]:
        """Tiny values that follow from the others, unless they are `given` themselves."""
        return {}

    @classmethod
    def _tiny(cls, overrides: Mapping[str, Any]) -> Self:
        declared = {name: (tiny, declaration) for name, tiny, declaration in cls._declared()}
        for name in overrides:
            if name not in declared:
                raise ModelError(unknown("hyperparameter", name, declared))
        given = {name: _checked(name, value, *declared[name]) for name, value in overrides.items()}
        values = {name: tiny for name, (tiny, _) in declared.items()} | given
        return cls(**cls.following(values, given) | given)

    @classmethod
    def read(cls, source: Source) -> Self:
        if source.format is None:
            return cls._tiny(source.values)
        values: dict[str, Any] = {}
        for name, tiny, declaration in cls._declared():
            spelling = getattr(declaration, source.format)
            value = _look_up(name, source, spelling)
            if value is None:
                if declaration.absent is REQUIRED:
                    key = f" (the key {spelling!r})" if isinstance(spelling, str) else ""
                    raise ModelError(f"the file does not give {name}{key}")
                value = declaration.absent(values) if callable(declaration.absent) else declaration.absent
            values[name] = _checked(name, value, tiny, declaration)
        return cls(**values)

    def write(self, format: Format) -> dict[str, Any]:
        """The values under the format's keys."""
        keys: dict[str, Any] = {}
        for name, _, declaration in self._declared():
            spelling = getattr(declaration, format)
            if isinstance(spelling, Codec):
                keys.update(spelling.write(self))
            elif spelling is not None:
                keys[spelling if isinstance(spelling, str) else spelling[0]] = getattr(self, name)
            elif declaration.absent is not REQUIRED and not callable(declaration.absent):
                self.require(name, declaration.absent, f"the {format} format has no key for it")
        return keys

    @classmethod
    def draws(cls) -> dict[str, tuple[Any, ...]]:
        """The values worth fuzzing, by field, the tiny value first."""
        return {name: (tiny, *declared.draws) for name, tiny, declared in cls._declared() if declared.draws}

    @classmethod
    def _declared(cls) -> list[tuple[str, Any, _Declaration]]:
        return [(f.name, f.default, f.metadata["hparam"]) for f in dataclasses.fields(cls)]


def _look_up(name: str, source: Source, spelling: Spelling) -> Any:
    if isinstance(spelling, Codec):
        try:
            return spelling.read(source)
        except KeyError:
            return None
        except ModelError:
            raise
        except (TypeError, ValueError, IndexError, AttributeError, ArithmeticError) as error:
            raise ModelError(f"the file's value for {name} makes no sense: {error}") from None
    keys = (spelling,) if isinstance(spelling, str) else spelling or ()
    return next((source.values[key] for key in keys if source.values.get(key) is not None), None)


def _checked(name: str, value: Any, tiny: Any, declaration: _Declaration) -> Any:
    if isinstance(tiny, tuple):
        if tiny and type(value) is type(tiny[0]):  # a list of one, as it is typed on a command line
            value = (value,)
        if not isinstance(value, tuple | list):
            raise ModelError(f"{name} must be a list such as {list(tiny)}, not {value!r}")
        return tuple(_checked(f"each of {name}", item, tiny[0] if tiny else 0.0, declaration) for item in value)
    if isinstance(tiny, float) and type(value) is int and abs(value) <= declaration.high:
        value = float(value)
    if type(value) is not type(tiny):
        wanted = {bool: "true or false", int: "a whole number", float: "a number", str: "a word"}[type(tiny)]
        raise ModelError(f"{name} must be {wanted}, not {value!r}")
    if isinstance(value, str):
        if value not in declaration.choices:
            raise ModelError(unknown(name, value, declaration.choices))
    elif not isinstance(value, bool) and (not declaration.low <= value <= declaration.high or math.isnan(value)):
        raise ModelError(f"{name} must be between {declaration.low} and {declaration.high}, not {value}")
    return value
