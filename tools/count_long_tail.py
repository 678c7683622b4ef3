"""Count the long tail: build each causal model of transformers, llama.cpp and mlx-lm tiny, load it, and run it.

A model counts if its library loads what was written and gives finite logits, and if its sparse attention, where it
has that, changes them. The status is 1 if under 95% of transformers' or llama.cpp's models count, or if a model that is
not causal lacks the mark that keeps the fuzzer off it.
"""

import argparse
import functools
import json
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import kvcheck
from kvcheck.models import long_tail
from kvcheck.models.sizes import NEVER_CROSSED
from kvcheck.native.build import find_build
from kvcheck.oracle.tolerance import relative_errors
from kvengine import Batch

TOKENS = [3 + 7 * i % 250 for i in range(40)]
CHANGED = 20
"""The token that is replaced, to see which logits depend on it."""

load_target = functools.cache(kvcheck.load_target)


def transformers_logits(path, prompts):
    import torch
    import transformers

    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(path, output_loading_info=True)
    if report["missing_keys"]:
        raise ValueError(f"the folder lacks {min(report['missing_keys'])}")
    return [loaded(torch.tensor([tokens]), use_cache=False).logits[0].detach().numpy() for tokens in prompts]


def mlx_lm_logits(model, prompts):
    session = load_target("mlx-lm").open(model, kvcheck.ContextOptions())
    return [session.forward(tokens) for tokens in prompts]


def llama_cpp_logits(model, tokens, build=None, **options):
    target = load_target("llama.cpp", lib=build and build.library)
    session, n = target.open(model, kvcheck.ContextOptions(n_seq_max=1, **options)), len(tokens)
    try:
        return session.decode(Batch(tokens=tokens, seqs=[(0,)] * n, positions=list(range(n)), logits=[True] * n))
    finally:
        session.close()


def effect_of_selecting(model, build):
    """How far sparse attention moves the logits, from those with a top-k that takes every key."""
    dense = long_tail.named(model.arch, "gguf", 0, {"index_topk": NEVER_CROSSED}, build)
    return relative_errors(*(llama_cpp_logits(each, TOKENS, build, **model.options) for each in (model, dense))).max()


def measure(name, model_format, build):
    """Its memory, why it is unfit, its bytes, and how far one changed token moves the logits before and after it."""
    model = long_tail.named(name, model_format, 0, {}, build)
    prompts = (TOKENS, [*TOKENS[:CHANGED], 1, *TOKENS[CHANGED + 1 :]])
    with tempfile.TemporaryDirectory() as folder:
        model.save(path := Path(folder, "model.gguf" if model_format == "gguf" else "model"))
        size = sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file())
        if model_format == "hf":
            usual, changed = transformers_logits(path, prompts)
        elif model_format == "mlx":
            usual, changed = mlx_lm_logits(model, prompts)
        else:
            usual, changed = (llama_cpp_logits(model, tokens, build, **model.options) for tokens in prompts)
            if model.options and not effect_of_selecting(model, build) > 1e-2:
                raise ValueError("its top-k makes no difference")
    if usual.shape != (len(TOKENS), model.n_vocab) or not np.isfinite(usual).all():
        raise ValueError("the logits are not finite, or have the wrong shape")
    moved = relative_errors(changed.astype(float), usual.astype(float))
    return model.memory_spec.kind, model.unfit, size, moved[:CHANGED].max(), moved[CHANGED + 2 :].max()


def measure_apart(name, model_format, build):
    """In a process of its own, since llama.cpp may abort."""
    load_target("llama.cpp", lib=build and build.library)
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(measure, name, model_format, build).result()


def count(model_format, build):
    """The memory kind of each name, and whether all is well."""
    kinds, sizes, signals, unmarked = {}, [], [], []
    for name in long_tail.installed(model_format, build):
        try:
            kind, unfit, size, before, after = (measure_apart if model_format == "gguf" else measure)(
                name, model_format, build
            )
        except Exception as error:
            kinds[name] = None
            print(f"  {name}: not built: {str(error)[:200]}", flush=True)
            continue
        kinds[name] = kind
        sizes.append(size)
        signals.append(after)
        if before > 1e-3 and not unfit:
            unmarked.append(name)
        notes = {
            f"{size / 1e6:.1f} MB": size >= 2e6,
            f"a wrong token shows by only {after:.0e}": after < 1e-2,
            f"the fuzzer skips it, as {unfit}": unfit,
        }
        if any(notes.values()):
            print(f"  {name}: {'; '.join(note for note, holds in notes.items() if holds)}", flush=True)
    print(
        f"{long_tail.LIBRARIES[model_format]}: {len(sizes)} of {len(kinds)} built ({len(sizes) / len(kinds):.1%}), "
        f"{sum(size < 2e6 for size in sizes)} under 2 MB; a wrong token moves later logits by {np.median(signals):.2f} "
        f"at the median, and by 0.01 or more in {sum(signal >= 1e-2 for signal in signals)}"
    )
    if unmarked:
        print(f"not causal, and not marked so: {', '.join(unmarked)}")
    return kinds, (len(sizes) >= 0.95 * len(kinds) or model_format == "mlx") and not unmarked


def main():
    parser = argparse.ArgumentParser(prog="tools/run count-long-tail", description=__doc__)
    parser.add_argument("--only", choices=long_tail.LIBRARIES.values(), help="count one library")
    parser.add_argument("--write", action="store_true", help="update the memory kinds that `kvcheck list` reads")
    parser.add_argument("--lib", metavar="DIR", help="the llama.cpp build")
    arguments = parser.parse_args()
    build = find_build(arguments.lib) if arguments.lib else None
    record, well = {each: dict(long_tail.recorded(each)) for each in long_tail.LIBRARIES}, True
    chosen = [each for each, library in long_tail.LIBRARIES.items() if arguments.only in (None, library)]
    for each in chosen:
        if not long_tail.installed(each, build):
            print(f"{long_tail.LIBRARIES[each]} is not counted, as it is missing: {long_tail.HOW_TO_GET[each]}")
            continue
        found, enough = count(each, build)
        stale = [name for name, kind in found.items() if record[each].get(name, "") != kind]
        if stale and not arguments.write:
            print(f"the recorded memory kinds differ for {', '.join(stale)}; --write updates them")
        record[each] |= found
        well &= enough
    if arguments.write:
        long_tail.KINDS_FILE.write_text(json.dumps(record, indent=1, sort_keys=True) + "\n", encoding="utf-8")
    return 0 if well and any(long_tail.installed(each, build) for each in chosen) else 1


if __name__ == "__main__":
    sys.exit(main())
