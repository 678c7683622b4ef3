"""Planting a fault in a temporary copy, and hunting for it there in another process."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from dataclasses import dataclass
from pathlib import Path

import kvengine

HERE = Path(__file__).parent
EXAMPLES = {
    "ring_target.py": ("ring_target:RingTarget", "gemma3"),
    "padded_target.py": ("padded_target:PaddedTarget", "mamba2"),
}
ONE_OF_EACH_KIND = ("llama", "gemma3", "deepseek32", "qwen3vl", "mamba2", "granitehybrid")


@dataclass(frozen=True)
class Fault:
    name: str
    kind: str
    file: str
    old: str
    new: str
    cause: str | None = None


def read_faults(file="faults.toml"):
    entries = tomllib.loads((HERE / file).read_text(encoding="utf-8"))
    return {name: Fault(name, entry.pop("class"), **entry) for name, entry in entries.items()}


def copy_sources(folder):
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(kvengine.__file__).parent, folder / "kvengine", ignore=ignored)
    shutil.copytree(HERE / "examples", folder, ignore=ignored, dirs_exist_ok=True)


def edited(source, fault):
    assert source.count(fault.old) == 1, (
        f"{fault.name}: its text occurs {source.count(fault.old)} times in {fault.file}"
    )
    return source.replace(fault.old, fault.new)


def hunt(fault, jobs):
    """Run each (method, seed) of `hunter.py` on the planted fault. The hunter is not told what or where it is."""
    with tempfile.TemporaryDirectory() as scratch:
        copy_sources(folder := Path(scratch))
        path = folder / fault.file
        path.write_text(edited(path.read_text(encoding="utf-8"), fault), encoding="utf-8")
        target, *archs = EXAMPLES.get(fault.file, ("engine", *ONE_OF_EACH_KIND))
        return run_hunter(folder, target, archs, jobs)


def environment(folder):
    """In which the copy in `folder` is the engine that gets imported."""
    path = os.pathsep.join(filter(None, (str(folder), str(HERE.parents[1]), os.environ.get("PYTHONPATH"))))
    return {**os.environ, "PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"}


def run_hunter(folder, target, archs, jobs, timeout=None):
    done = subprocess.run(
        [sys.executable, str(HERE / "hunter.py"), json.dumps([target, archs, jobs])],
        env=environment(folder),
        cwd=folder,
        capture_output=True,
        text=True,
        check=False,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)
