"""vLLM as a target. The library is imported when the first case runs."""

import importlib
import pprint
from pathlib import Path
from typing import Any

from kvcheck import AnyModel, Case, Features, Outcome, Server, Unsupported, Update, UsageError
from kvcheck.ext import Options, Reproducer, described, options_of, version_of
from kvcheck.targets.vllm import release
from kvcheck.targets.vllm.memory import Layer
from kvcheck.targets.vllm.options import (
    CONNECTORS,
    Menu,
    config_arguments,
    habits,
    has_draft_layer,
    layers_of,
    menu_for,
    n_adapters,
    wider_kind,
)
from kvcheck.targets.vllm.promises import LEVERS, Promises
from kvcheck.targets.vllm.transfers import Link

_QUOTED = "host asking memory layers states images transfers offloading runner executor configuration server"
"""In the order that a reproducer needs them."""
_SETUP = """\
def start():
    config = configure(**{config})
    machine = Machine(**{machine})
    return VllmServer(config, machine, Habits(**{habits}))
"""


class VllmTarget:
    name = "vllm"
    catalogue = Path(__file__).with_name("faults")
    examples = 100
    distribution = "vllm"
    releases = release.TESTED
    replaces = ("the worker",)
    devices = ("cpu",)
    install = "pip install vllm; or, without a GPU, use the python that ci/install-vllm prints"

    def before_fork(self) -> None:
        release.load()  # on a busy machine, it would count as a step that hangs

    def options(self, model: AnyModel) -> Menu:
        return {name: values for name, values in menu_for(model.memory_spec).items() if name not in release.lacking()}

    def features(self, model: AnyModel, options: Options) -> Features:
        drops_requests = options.get("transfer_fails_one_in") and options["kv_load_failure_policy"] == "fail"
        block_size = options["block_size"]
        return Features(
            capacity=options["n_ctx"],
            pool=0 if drops_requests else None,  # the server itself holds that only a failed load may cause that
            fields=("n", "seed", "salt", "cache", "priority", "images", *(["adapter"] if n_adapters(options) else [])),
            actions=("reset",),
            edges=(block_size, block_size, 2 * block_size, min(options["n_batch"], options["n_ctx"])),
            events=("hits", "preemptions", "restores", "failed transfers", "block copies", "rejected drafts"),
            promises=[*Promises(model.memory_spec, options)],
            levers={name: values for name, values in LEVERS.items() if name in options},
            tiers=[{"offload": "native", "n_spare_blocks": 0}],
            untried=[f"{name} (not in this release)" for name in release.lacking()],
            image_size=options["image_size"],
            as_worker=True,
        )

    def start(self, model: AnyModel, options: Options) -> Server:
        release.load()
        from kvcheck.targets.vllm.configuration import configure
        from kvcheck.targets.vllm.executor import Machine
        from kvcheck.targets.vllm.server import Habits, VllmServer

        class _Refusing(VllmServer):
            def step(self) -> list[Update]:
                """Some releases say only at the first request that they cannot have two features together."""
                try:
                    return super().step()
                except AssertionError as error:
                    if "not supported" in str(error):
                        raise Unsupported(f"vLLM refuses the options: {error}") from None
                    raise

        try:
            config = configure(**_config(model, options))
            machine = Machine(**_machine(model, options), inspect=release.require_known_orders)
            return _Refusing(config, machine, Habits(**habits(options)))
        except Exception as error:
            if version_of(self) not in release.TESTED and isinstance(error, ImportError | AttributeError | TypeError):
                raise release.refusal(described(error)[0]) from None
            if words := release.words_of_refusal(error):
                raise Unsupported(f"vLLM refuses the options: {words}") from None
            raise

    def reproducer(self, case: Case, outcome: Outcome, folder: Path) -> str:
        release.load()
        model, options = case.build_model(), options_of(self, case)
        parts = {"config": _config(model, options), "machine": _machine(model, options), "habits": habits(options)}
        setup = _SETUP.format(**{name: _written(part) for name, part in parts.items()})
        modules = [importlib.import_module(f"{__package__}.{name}") for name in _QUOTED.split()]
        title = f"Written for vLLM {version_of(self)}. It needs no GPU."
        return Reproducer(title=title, modules=modules, setup=setup, start="start()").write(outcome, folder)


def _config(model: AnyModel, options: Options) -> dict[str, Any]:
    if not options["connector"]:
        return config_arguments(options, model.memory_spec)
    module, _, name = str(options["connector"]).partition(":")
    arguments = config_arguments({**options, "offload": _half_for(module, name)}, model.memory_spec)
    arguments.get("kv_transfer", {}).update(kv_connector=name, kv_connector_module_path=module)
    return arguments


def _half_for(module: str, name: str) -> str:
    """Which of the worker's halves a user's connector needs."""
    try:
        bases = {base.__name__ for base in getattr(importlib.import_module(module), name).__mro__}
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise UsageError(f"connector must be an importable module:Class. {described(error)[0]}") from None
    for half, base in CONNECTORS.items():
        if base in bases:
            return half
    raise UsageError(f"kvcheck cannot be the worker's half of {name}: it extends no {' or '.join(CONNECTORS.values())}")


def _machine(model: AnyModel, options: Options) -> dict[str, Any]:
    drafter = [("draft", 0)] * has_draft_layer(options)
    return {
        "layers": [Layer(*layer) for layer in layers_of(model.memory_spec) + drafter],
        "wider": wider_kind(options),
        "checkpoint_alignment": options.get("checkpoint_alignment"),
        "largest_image": options["image_size"],
        "n_spare_blocks": options["n_spare_blocks"],
        "n_offloaded": options["n_offloaded"],
        "link": Link(options["transfer_delay"], options["transfers_in_order"], options.get("transfer_fails_one_in", 0)),
    }


def _written(arguments: dict[str, Any]) -> str:
    return pprint.pformat(arguments, width=100, compact=True, sort_dicts=False).replace("\n", "\n" + " " * 8)
