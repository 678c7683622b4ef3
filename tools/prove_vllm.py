"""Faults planted in vLLM, by wrapping its methods. Each must be caught by a default run that has the known file."""

import argparse
import contextlib
import copy
import dataclasses
import importlib.util
import itertools
import pkgutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import kvcheck
from kvcheck.commands.subjects import ONE_OF_EACH_KIND
from kvcheck.findings.known import covers, load_known
from kvcheck.generate.recipe import Recipe
from kvcheck.levels import SERVING
from kvcheck.targets.vllm import release
from tools.drawing import drawn_case

KNOWN = Path(__file__).parents[1] / "known" / "vllm-0.36.0.toml"
FAULTS = {}
"""By name: the class in the serving level's list, what is wrapped, and the wrapper. That gets the original first."""

SCHEDULER = "v1.core.sched.scheduler.Scheduler"
CACHE = "v1.core.kv_cache_manager.KVCacheManager"
POOL = "v1.core.block_pool.BlockPool"
KEYS = "v1.core.kv_cache_utils"
WINDOW = "v1.core.single_type_kv_cache_manager.SlidingWindowManager"
MAMBA = "v1.core.single_type_kv_cache_manager.MambaManager"
OFFLOAD = "distributed.kv_transfer.kv_connector.v1.offloading.scheduler.OffloadingConnectorScheduler"


def fault(kind, place):
    return lambda wrapper: FAULTS.setdefault(wrapper.__name__.replace("_", "-"), (kind, f"vllm.{place}", wrapper))


@fault("S1", "v1.core.kv_cache_coordinator.KVCacheCoordinator.cache_blocks")
def filed_a_token_early(real, self, request, n):
    return real(self, request, min(n + 1, request.num_tokens))


@fault("S1", f"{KEYS}.hash_block_tokens")
def filed_without_its_prefix(real, function, parent, tokens, extra):
    return real(function, None, tokens, extra)


@fault("S2", f"{KEYS}.hash_block_tokens")
def last_token_of_a_block_is_not_compared(real, function, parent, tokens, extra):
    return real(function, parent, tokens[:-1], extra)


@fault("S2", "v1.core.kv_cache_coordinator.UnitaryKVCacheCoordinator.find_longest_cache_hit")
def hit_takes_the_last_token(real, self, hashes, most, *more, **keywords):
    return real(self, hashes, most + 1, *more, **keywords)


@fault("S3", f"{CACHE}.take_kv_cache_block_copies")
def shared_block_is_not_copied(real, self):
    copies, retained = real(self)
    return copies[:-1] or copies, retained


@fault("S3", f"{POOL}.move_block_hashes")
def entry_stays_on_the_block_that_is_written(real, self, source, destination):
    pass


@fault("S4", f"{POOL}._maybe_evict_cached_block")
def reused_block_keeps_its_entry(real, self, block):
    block.reset_hash()


@fault("S4", f"{WINDOW}.get_num_skipped_tokens")
def window_is_freed_a_token_early(real, self, n):
    return real(self, n + 1)


@fault("S4", f"{POOL}.reset_prefix_cache")
def reset_keeps_the_entries(real, self):
    return self.get_num_free_blocks() == self.num_gpu_blocks - 1 or real(self)


@fault("S5", f"{SCHEDULER}._mamba_block_aligned_split")
def state_is_taken_off_the_blocks_edge(real, self, request, n, *more):
    return n


@fault("S5", f"{POOL}.is_block_unmaterialized")
def state_is_offered_before_it_is_computed(real, self, block):
    return False


@fault("S6", f"{MAMBA}.find_longest_cache_hit")
def states_agree_to_a_longer_hit(real, **keywords):
    blocks, length = real(**keywords)
    size = keywords["block_size"]
    if length and length + size <= keywords["max_length"]:
        return tuple([keywords["block_pool"].null_block, *each] for each in blocks), length + size
    return blocks, length


@fault("S6", f"{WINDOW}.find_longest_cache_hit")
def window_agrees_to_a_hit_that_it_partly_has(real, manager_config, **keywords):
    params = dataclasses.replace(manager_config.params, sliding_window=2)
    return real(manager_config=dataclasses.replace(manager_config, params=params), **keywords)


@fault("S7", f"{SCHEDULER}._preempt_request")
def preempted_request_keeps_its_count(real, self, request, *more, **keywords):
    n = request.num_computed_tokens
    real(self, request, *more, **keywords)
    request.num_computed_tokens = n


@fault("S7", f"{SCHEDULER}._preempt_request")
def preemption_forgets_the_step_in_flight(real, self, request, *more, **keywords):
    real(self, request, *more, **keywords)
    request.num_stale_output_tokens = 0


@fault("S8", f"{CACHE}.free")
def abort_leaks(real, self, request):
    if request.status.name != "FINISHED_ABORTED":
        real(self, request)


@fault("S8", f"{CACHE}.free")
def abort_frees_shared_blocks(real, self, request):
    for block in itertools.chain(*self.get_blocks(request.request_id).blocks):
        if request.status.name == "FINISHED_ABORTED" and not block.is_null:
            block.ref_cnt = 1
    real(self, request)


@fault("S9", f"{SCHEDULER}.update_from_output")
def rejected_drafts_count_as_computed(real, self, *arguments):
    before = {request: request.num_computed_tokens for request in self.running}
    outputs = real(self, *arguments)
    for request in before.keys() & {*self.running}:
        request.num_computed_tokens = before[request]
    return outputs


@fault("S9", f"{CACHE}.allocate_slots")
def drafter_gets_no_room(real, self, *arguments, **keywords):
    return real(self, *arguments, **keywords | {"num_lookahead_tokens": 0})


@fault("S10", f"{OFFLOAD}.build_connector_meta")
def block_is_given_away_while_it_is_stored(real, self, output):
    return dataclasses.replace(real(self, output), jobs_to_flush=set())


@fault("S10", f"{SCHEDULER}.update_from_output")
def failed_load_counts_as_done(real, self, step, output):
    if output.kv_connector_output:
        output.kv_connector_output.failed_recving = set()
    return real(self, step, output)


@fault("S10", "v1.kv_offload.cpu.manager.CPUOffloadingManager.complete_store")
def failed_store_counts_as_done(real, self, keys, context, trigger, success=True):
    return real(self, keys, context, trigger=trigger)


@fault("S10", "v1.simple_kv_offload.manager.SimpleCPUOffloadScheduler.build_connector_meta")
def load_lands_in_the_wrong_order(real, self, output):
    orders = real(self, output)
    return dataclasses.replace(orders, load_gpu_blocks=orders.load_gpu_blocks[::-1])


@fault("S10", f"{SCHEDULER}._get_new_block_ids_to_zero")
def block_of_a_state_is_not_zeroed(real, self):
    real(self)


@fault("S11", f"{KEYS}.generate_block_hash_extra_keys")
def key_lacks_the_salt(real, request, *more):
    (unsalted := copy.copy(request)).cache_salt = None
    return real(unsalted, *more)


@fault("S11", f"{KEYS}._gen_lora_extra_hash_keys")
def key_lacks_the_adapter(real, request):
    return []


@fault("S11", f"{KEYS}._gen_mm_extra_hash_keys")
def key_lacks_the_image(real, *arguments):
    return [], real(*arguments)[1]


@fault("S12", f"{SCHEDULER}._update_from_kv_xfer_finished")
def end_of_a_load_is_missed(real, self, output):
    return real(self, dataclasses.replace(output, finished_recving=None))


@fault("S12", "v1.core.encoder_cache_manager.EncoderCacheManager.free_encoder_input")
def images_are_never_released(real, *arguments):
    pass


@fault("S13", "v1.core.kv_cache_coordinator.UnitaryKVCacheCoordinator.find_longest_cache_hit")
def hit_stops_a_block_early(real, self, hashes, most, *more, **keywords):
    return real(self, hashes[:-1], most, *more, **keywords)


@fault("S13", f"{KEYS}.generate_block_hash_extra_keys")
def key_has_the_requests_id(real, request, start, *more):
    keys, *rest = real(request, start, *more)
    return (*(keys or ()), request.request_id) if start >= 16 else keys, *rest


@fault("S13", "v1.core.kv_cache_coordinator.KVCacheCoordinator.cache_blocks")
def blocks_of_the_answer_are_not_filed(real, self, request, n):
    return real(self, request, min(n, request.num_prompt_tokens))


@fault("S13", f"{WINDOW}.find_longest_cache_hit")
def window_asks_for_twice_its_size(real, manager_config, **keywords):
    params = dataclasses.replace(manager_config.params, sliding_window=2 * manager_config.params.sliding_window + 1)
    return real(manager_config=dataclasses.replace(manager_config, params=params), **keywords)


@fault("S13", f"{MAMBA}.find_longest_cache_hit")
def states_are_looked_for_a_block_early(real, **keywords):
    return real(**keywords | {"max_length": max(keywords["max_length"] - keywords["block_size"], 0)})


@fault("S13", f"{OFFLOAD}.get_num_new_matched_tokens")
def host_is_not_asked(real, self, *arguments, **keywords):
    real(self, *arguments, **keywords)
    return 0, False


@contextlib.contextmanager
def planted(name):
    release.load()
    _, place, wrapper = FAULTS[name]
    real = pkgutil.resolve_name(place)

    def wrapped(*arguments, **keywords):
        return wrapper(real, *arguments, **keywords)

    with mock.patch(place, staticmethod(wrapped) if hasattr(real, "__self__") else wrapped):
        yield


def cases_of_a_run(target, archs, seed):
    """The drawn ones come first, as they catch most."""
    for index, arch in itertools.product(range(target.examples), archs):
        yield index, arch, drawn_case(target, arch, seed, index)
    for arch in archs:
        for tour in SERVING.tours(target, SERVING.survey(target, Recipe(arch)).blank, {}):
            yield "short", arch, SERVING.lay_out(target, tour).case


def catches(name, seed, archs=ONE_OF_EACH_KIND):
    """Each of a default run's cases that fails only with the fault, and that no known entry excuses."""
    target, known = kvcheck.load_target("vllm"), load_known(KNOWN)
    for index, arch, case in cases_of_a_run(target, archs, seed):
        with planted(name):
            outcome = kvcheck.run_case(target, case)
        excused = any(
            entry.is_for(target) and covers(entry.archs, arch) and entry.pattern.fits(case, outcome) for entry in known
        )
        if outcome.failure and not excused and not kvcheck.run_case(target, case).failure:
            assert not outcome.failure.message.startswith(("TypeError", "AttributeError")), "the wrapper is out of date"
            yield f"{arch} {index}", outcome.failure


def main():
    parser = argparse.ArgumentParser(prog="tools/run prove-vllm", description=__doc__)
    parser.add_argument("names", nargs="*", choices=[[], *FAULTS], metavar="FAULT")
    parser.add_argument("--seed", type=int, default=0)
    arguments, n_missed = parser.parse_args(), 0
    if importlib.util.find_spec("vllm") is None:  # it has an environment of its own
        python = subprocess.check_output(["ci/install-vllm"], text=True).strip()
        return subprocess.run([python, "-m", "tools.prove_vllm", *sys.argv[1:]], check=False).returncode
    for name in arguments.names or FAULTS:
        case, failure = next(catches(name, arguments.seed), ("MISSED", None))
        n_missed += not failure
        print(f"{FAULTS[name][0]:<4}{name:<44}{case:<18}{failure.message[:80] if failure else ''}", flush=True)
    return bool(n_missed)


if __name__ == "__main__":
    sys.exit(main())
