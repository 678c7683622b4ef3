"""vLLM as a target. The library is imported when the first case runs."""

import importlib
import importlib.metadata
import pprint
from pathlib import Path
from typing import Any

from kvcheck import AnyModel, Case, Features, Outcome, Server, Unsupported, Update
from kvcheck.ext import Drawn, Options, Reproducer, described, options_of, version_of
from kvcheck.targets.lmcache import offload as lmcache
from kvcheck.targets.vllm import connectors, release
from kvcheck.targets.vllm.memory import Layer
from kvcheck.targets.vllm.models import alignments_of, menu_of, require_the_architecture, sizes_for_the_real_runner
from kvcheck.targets.vllm.options import (
    Menu,
    config_arguments,
    habits,
    has_draft_layer,
    layers_of,
    menu_for,
    n_adapters,
    transfer_arguments,
    wider_kind,
)
from kvcheck.targets.vllm.promises import LEVERS, Promises
from kvcheck.targets.vllm.transfers import Link

_QUOTED = """host asking memory layers states images transfers offloading tensors own_half runner executor configuration
resting server"""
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
    replaces: tuple[str, ...] = ("the worker",)
    devices = ("cpu",)
    install = "pip install vllm; or, without a GPU, use the python that ci/install-vllm prints"

    def before_fork(self) -> None:
        release.load()  # on a busy machine, it would count as a step that hangs

    def options(self, model: AnyModel) -> Menu:
        menu = {name: values for name, values in menu_for(model.memory_spec).items() if name not in release.lacking()}
        menu |= {"offload": Drawn(menu["offload"]).or_set_to("lmcache"), **menu_of(model)}
        return {**menu, **lmcache.menu(model.memory_spec)}

    def features(self, model: AnyModel, options: Options) -> Features:
        options = _in_effect(model, options)
        drops_requests = options.get("transfer_fails_one_in") and options["kv_load_failure_policy"] == "fail"
        block_size = options["block_size"]
        features = Features(
            capacity=options["n_ctx"],
            pool=0 if drops_requests else None,  # the server itself holds that only a failed load may cause that
            fields=("n", "seed", "salt", "cache", "priority", "images", *(["adapter"] if n_adapters(options) else [])),
            actions=("reset",) if _can_reset(options) else (),
            edges=(block_size, block_size, 2 * block_size, min(options["n_batch"], options["n_ctx"])),
            events=("hits", "preemptions", "restores", "failed transfers", "block copies", "rejected drafts"),
            promises=[*Promises(model.memory_spec, options)],
            levers={name: values for name, values in LEVERS.items() if name in options},
            tiers=[{"offload": "native", "n_spare_blocks": 0}],
            untried=[f"{name} (not in this release)" for name in release.lacking()],
            image_size=options["image_size"],
            hparams=sizes_for_the_real_runner(model),
            as_worker=True,
        )
        return lmcache.features(features, model.memory_spec, options) if lmcache.is_chosen(options) else features

    def start(self, model: AnyModel, options: Options) -> Server:
        release.load()
        require_the_architecture(model)
        from kvcheck.targets.vllm.configuration import configure
        from kvcheck.targets.vllm.executor import Machine
        from kvcheck.targets.vllm.server import Habits, VllmServer

        options = _in_effect(model, options)
        try:
            machine = Machine(**_machine(model, options), inspect=release.require_known_orders)
            if lmcache.is_chosen(options):
                return _Refusing(lmcache.start(model.memory_spec, options, machine, Habits(**habits(options))))
            return _Refusing(VllmServer(configure(**_config(model, options)), machine, Habits(**habits(options))))
        except Exception as error:
            if version_of(self) not in self.releases and isinstance(error, ImportError | AttributeError | TypeError):
                raise release.refusal(described(error)[0]) from None
            if words := release.words_of_refusal(error):
                raise Unsupported(f"vLLM refuses the options: {words}") from None
            raise

    def reproducer(self, case: Case, outcome: Outcome, folder: Path) -> str:
        release.load()
        options = _in_effect(model := case.build_model(), options_of(self, case))
        parts = {"config": _config(model, options), "machine": _machine(model, options), "habits": habits(options)}
        modules = [importlib.import_module(f"{__package__}.{name}") for name in _QUOTED.split()]
        setup, engines = _SETUP, f"vLLM {importlib.metadata.version('vllm')}"
        if lmcache.is_chosen(options):
            parts |= lmcache.parts(model.memory_spec, options)
            setup, modules, engines = lmcache.SETUP, modules + lmcache.quoted(), f"{lmcache.named()} on {engines}"
        setup = setup.format(**{name: _written(part) for name, part in parts.items()})
        title = f"Written for {engines}. It needs no GPU."
        return Reproducer(title=title, modules=modules, setup=setup, start="start()").write(outcome, folder)


class _Refusing:
    """Some releases say only at the first request that they cannot have two features together."""

    def __init__(self, server: Any) -> None:
        self._step, self.send, self.abort, self.reset = server.step, server.send, server.abort, server.reset
        self.counts, self.close = server.counts, server.close

    def step(self) -> list[Update]:
        try:
            return list(self._step())
        except AssertionError as error:
            if "not supported" in str(error):
                raise Unsupported(f"vLLM refuses the options: {error}") from None
            raise


def _in_effect(model: AnyModel, options: Options) -> Options:
    return lmcache.fitted(options, model.memory_spec) if lmcache.is_chosen(options) else options


def _config(model: AnyModel, options: Options) -> dict[str, Any]:
    if lmcache.is_chosen(options):
        return lmcache.engine_arguments(options, model.memory_spec)
    if not options["connector"]:
        return config_arguments(options, model.memory_spec)
    module, _, name = str(options["connector"]).partition(":")
    arguments = config_arguments({**options, "offload": _stand_in_for(options)}, model.memory_spec)
    if _has_own_half(options):
        arguments["kv_transfer"] = transfer_arguments(options, name, {})
        if not options.get("disable_hybrid_kv_cache_manager"):  # vLLM then asks the connector
            arguments["scheduler"].pop("disable_hybrid_kv_cache_manager", None)
    if transfer := arguments.get("kv_transfer"):
        transfer.update(kv_connector=name, kv_connector_module_path=module)
        transfer["kv_connector_extra_config"].update(connectors.extra_config(options["connector_config"]))
    return arguments


def _stand_in_for(options: Options) -> str | None:
    return connectors.stand_in_for(connectors.named(options["connector"]))


def _has_own_half(options: Options) -> bool:
    return bool(options.get("connector")) and not _stand_in_for(options)


def _can_reset(options: Options) -> bool:
    return not _has_own_half(options) or connectors.can_reset(connectors.named(options["connector"]))


def _machine(model: AnyModel, options: Options) -> dict[str, Any]:
    drafter = [("draft", 0)] * has_draft_layer(options)
    return {
        "layers": [Layer(*layer) for layer in layers_of(model.memory_spec) + drafter],
        "wider": wider_kind(options),
        "checkpoint_alignment": options.get("checkpoint_alignment", alignments_of(model)[0]),
        "largest_image": options["image_size"],
        "n_spare_blocks": options["n_spare_blocks"],
        "n_offloaded": options["n_offloaded"],
        **({"own_half": True} if _has_own_half(options) else {}),
        **(lmcache.machine_arguments(options) if lmcache.is_chosen(options) else {}),
        "link": Link(
            options["transfer_delay"], options.get("transfers_in_order", True), options.get("transfer_fails_one_in", 0)
        ),
    }


def _written(arguments: dict[str, Any]) -> str:
    return pprint.pformat(arguments, width=100, compact=True, sort_dicts=False).replace("\n", "\n" + " " * 8)
