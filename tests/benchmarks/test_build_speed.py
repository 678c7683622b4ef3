"""Building tiny llama in a cold process, beside transformers building the same model."""

import os
import resource
import subprocess
import sys

import pytest

OURS = "import kvcheck; kvcheck.tiny_model('llama')"
THEIRS = """
import sys, transformers
transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(sys.argv[1]))
"""


def cpu_seconds(program, *arguments, **variables):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, "-c", program, *arguments], check=True, env=os.environ | variables)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


@pytest.mark.needs("transformers")
def test_building_is_twenty_times_as_fast_as_in_transformers(benchmark, tiny_model_path, tmp_path):
    folder = tiny_model_path("llama", format="hf")
    ours, theirs = [], []
    # An installed package has its bytecode, as transformers does here. A checkout may have none, or be read-only.
    compiled = {"PYTHONPYCACHEPREFIX": str(tmp_path), "PYTHONDONTWRITEBYTECODE": ""}

    def one_round():  # by turns, so that a busy machine slows both alike
        theirs.append(cpu_seconds(THEIRS, folder))
        ours.extend(cpu_seconds(OURS, **compiled) for _ in range(3))

    benchmark.pedantic(one_round, rounds=3)
    benchmark.extra_info.update({"kvcheck, ms": round(min(ours) * 1e3), "transformers, ms": round(min(theirs) * 1e3)})
    print(benchmark.extra_info)
    assert min(theirs) / min(ours) >= 20
