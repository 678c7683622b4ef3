"""The server as a target."""

import importlib.metadata
from collections.abc import Mapping, Sequence
from typing import Any

from kvcheck import AnyModel, Features, Unsupported
from kvcheck.ext import Options, is_trained
from kvengine import Model

from .front import Front
from .promises import Promises
from .scheduler import Settings

_SELDOM = (False,) * 11 + (True,)
_SWITCHES = {"adapter": "lora", "images": "pictures"}


class ServerTarget:
    name = "server"
    version = importlib.metadata.version("kvcheck")
    devices = ("cpu",)
    examples = 50

    def options(self, model: AnyModel) -> Mapping[str, Sequence[Any]]:
        menu = {
            "n_ctx": (64, 24, 32, 48),
            "n_seq_max": (4, 1, 2, 3),
            "n_ubatch": (32, 32, 32, 8),
            "n_batch": (32, 32, 5, 8),
            "block_size": (4, 1, 2, 8),
            "checkpoint_every": (16, 8, 64),
            "n_resident": (8, 8, 0, 2, 4),
            "n_offloaded": (0, 4, 32),
            "n_draft": (0, 0, 0, 1, 3),
            "lora": _SELDOM,
            "pictures": _SELDOM,
            "mtp": (False, False, True),
            "chats": (False, False, False, True) if _end_of_turn(model) else (False,),
        }
        # A window's cache has room for a window a sequence and a micro-batch, and loses keys only if that is little.
        tight = {"n_ctx": (64, 64, 32, 96), "n_seq_max": (2, 1, 3), "n_ubatch": (8,), "n_resident": (2, 1, 2, 4)}
        return menu | tight if model.memory_spec.windows else menu

    def far_options(self, model: AnyModel, n_tokens: int, n_requests: int) -> Mapping[str, Sequence[Any]]:
        return {
            "n_ctx": (n_tokens,),
            "n_seq_max": (n_requests,),
            "n_ubatch": (512, 128, 100),
            "n_batch": (512, 256, 2048),
            "block_size": (16, 32, 64, 256),
            "checkpoint_every": (256, 512, 1024),
            "n_resident": (8, 33, 70),
            "n_offloaded": (0, 32, 200),
            "n_draft": (0, 0, 8, 16) if n_requests <= 2 and n_tokens < 500 else (0,),  # each draft rereads its text
        }

    def features(self, model: AnyModel, options: Options) -> Features:
        return Features(
            capacity=options["n_ctx"],
            fields=("n", "seed", "salt", "cache", *(field for field, name in _SWITCHES.items() if options[name])),
            switches=_SWITCHES,
            applies_adapters=True,
            image_size=4,
            chats=options["chats"],
            actions=("reset",),
            n_slots=max(options["n_seq_max"], 4),
            edges=(options["block_size"], options["checkpoint_every"], options["n_batch"]),
            events=("hits", "evictions", "preemptions", "restores", "rejected drafts"),
            promises=[*Promises(_settings(model, options), can_rewind=model.memory_spec.kind in ("kv", "sparse"))],
            levers={"n_resident": (64,), "n_offloaded": (64,), "checkpoint_every": (8,), "block_size": (1,)},
            tiers=[{"n_resident": 2, "n_offloaded": 32, "chats": _end_of_turn(model) is not None}],
            shares_arithmetic=True,
        )

    def start(self, model: AnyModel, options: Options) -> Front:
        if not isinstance(model, Model):
            raise Unsupported(f"the engine has no architecture for {model.arch}; choose another --target")
        return Front(model, _settings(model, options))


def _settings(model: AnyModel, options: Options) -> Settings:
    named = {name: value for name, value in options.items() if name not in (*_SWITCHES.values(), "chats")}
    return Settings(**named, end_of_turn=_end_of_turn(model) if options["chats"] else None)


def _end_of_turn(model: AnyModel) -> int | None:
    """Only a tiny model's tokenizer is sure to be the one that chats are drawn in."""
    return model.tokenizer.eos if isinstance(model, Model) and model.tokenizer and not is_trained(model) else None
