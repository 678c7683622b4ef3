"""Faults planted in a copy of LMCache. Each must be caught by a default run that has the known file."""

import argparse
import contextlib
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import kvcheck
from kvcheck.commands.subjects import ONE_OF_EACH_KIND
from kvcheck.targets.lmcache.release import TESTED
from tools.faults.planting import edited, read_faults

KNOWN = Path(__file__).parents[1] / "known" / f"lmcache-{TESTED[-1]}.toml"
FAULTS = read_faults("lmcache.toml")


def installed():
    return Path(importlib.util.find_spec("lmcache").origin).parent


@contextlib.contextmanager
def planted(fault):
    """An environment in which the copy is imported. All its other files are links."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(shutil.copytree(installed(), Path(folder, "lmcache"), copy_function=os.symlink), fault.file)
        text = edited(path.read_text(encoding="utf-8"), fault)
        path.unlink()
        path.write_text(text, encoding="utf-8")
        yield {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, (folder, os.environ.get("PYTHONPATH"))))}


def hunt(seed):
    """A default run, up to its first finding. It is not told what was planted."""
    target = kvcheck.load_target("lmcache")
    for arch in ONE_OF_EACH_KIND:
        for finding in kvcheck.find_faults(target, arch, seed=seed, known=KNOWN, max_findings=1).findings:
            print(f"{arch}: {finding.failure.message}")
            return


def main():
    parser = argparse.ArgumentParser(prog="tools/run prove-lmcache", description=__doc__)
    parser.add_argument("names", nargs="*", choices=[[], *FAULTS], metavar="FAULT")
    parser.add_argument("--seed", type=int, default=0)
    arguments, n_missed = parser.parse_args(), 0
    if importlib.util.find_spec("lmcache") is None:  # it has an environment of its own
        python = subprocess.check_output(["ci/install-lmcache"], text=True).strip()
        return subprocess.run([python, "-m", "tools.prove_lmcache", *sys.argv[1:]], check=False).returncode
    command = [sys.executable, "-c", f"from tools.prove_lmcache import hunt; hunt({arguments.seed})"]
    for name in arguments.names or FAULTS:
        before = sum(os.times()[2:4])
        with planted(FAULTS[name]) as environment:
            caught = subprocess.check_output(command, env=environment, text=True).strip()
        n_missed += not caught
        print(f"{name:<44}{sum(os.times()[2:4]) - before:4.0f} CPU s  {caught[:120] or 'MISSED'}", flush=True)
    return bool(n_missed)


if __name__ == "__main__":
    sys.exit(main())
