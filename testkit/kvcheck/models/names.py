"""Which architecture a name means: an exact one, or else one of the long tail."""

import contextlib
import difflib
import itertools

from kvcheck.models import long_tail
from kvcheck.models.gguf.recipes import NOT_CAUSAL
from kvcheck.models.long_tail import HOW_TO_GET, LIBRARIES, installed, spelling
from kvcheck.native.build import Build
from kvengine import ModelError
from kvengine.ext import architectures, find_architecture, folded_name


def canonical_name(arch: str, model_format: str | None = None, build: Build | None = None) -> str:
    """Raises `ModelError`, with suggestions, for an unknown name."""
    return exact_name(arch) or in_long_tail(arch, model_format, build)[0]


def every_name(model_format: str | None, build: Build | None) -> list[str]:
    """The exact architectures, and then the long tail of the library that reads this format."""
    formats = long_tail.readable(model_format) if model_format else []
    tail = [name for each in formats for name in installed(each, build)]
    return [*(each.name for each in architectures()), *sorted(name for name in tail if not exact_name(name))]


def exact_name(arch: str) -> str | None:
    with contextlib.suppress(ModelError):
        return find_architecture(arch).name
    return None


def spellings(arch: str) -> list[str]:
    """The name itself, and then its GGUF and Hugging Face spellings, if it is exact."""
    exact = find_architecture(arch) if exact_name(arch) else None
    return [arch, *filter(None, (exact.name, exact.hf_type) if exact else ())]


def same_architecture(one: str, other: str) -> bool:
    return folded_name(exact_name(one) or one) == folded_name(exact_name(other) or other)


def in_long_tail(arch: str, wanted: str | None, build: Build | None) -> tuple[str, str]:
    """The name in its library's spelling, and that library's format."""
    formats = long_tail.readable(wanted) if wanted else list(LIBRARIES)
    for each, typed in itertools.product(formats, spellings(arch)):
        if name := spelling(typed, installed(each, build)):
            return name, each
    for each in formats:
        if not installed(each, build) and spelling(arch, long_tail.recorded(each)):
            raise ModelError(
                f"the architecture {arch} comes from {LIBRARIES[each]}, which is missing: {HOW_TO_GET[each]}"
            )
    if name := spelling(arch, NOT_CAUSAL):
        raise ModelError(f"llama.cpp's {name} cannot be checked: {NOT_CAUSAL[name]}")
    for each in [each for each in LIBRARIES if each not in formats]:
        if spelling(arch, installed(each, build)):
            raise ModelError(f"{LIBRARIES[formats[-1]]} has no architecture {arch}; {LIBRARIES[each]} has")
    exact = [architecture.name for architecture in architectures()]
    known = {folded_name(name): name for name in (*(n for each in formats for n in installed(each, build)), *exact)}
    near = [known[name] for name in difflib.get_close_matches(folded_name(arch), known, n=3)]
    hint = f" Did you mean {' or '.join(near)}?" if near else ""
    more = ", and the others that `kvcheck list` shows" if len(known) > len(exact) else ""
    raise ModelError(f"unknown architecture {arch!r}.{hint} The choices are: {', '.join(exact)}{more}")
