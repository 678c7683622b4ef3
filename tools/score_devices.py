"""Plants each fault of `faults/on_device.c` under the pinned llama.cpp, and hunts it blind: [BACKEND [SECONDS]]."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from kvcheck.ext.llama_cpp import find_build

ROOT = Path(__file__).parents[1]
FAULTS = {
    "copy-is-not-awaited": "llama",
    "upload-is-not-awaited": "llama",
    "download-is-aligned-down": "llama",
    "shift-works-on-a-temporary": "llama",
    "state-is-not-zeroed": "mamba2",
    "kernel-is-wrong": "llama",
}
"""Each with an architecture that has what it breaks."""


def planter(lib, folder):
    """The library for LD_PRELOAD."""
    build, library = find_build(lib), Path(folder, "on_device.so")
    flags = [f"-I{build.header.parent}", f"-L{build.library.parent}", f"-Wl,-rpath,{build.library.parent}"]
    source = ROOT / "tools/faults/on_device.c"
    subprocess.run(["cc", "-shared", "-fPIC", source, *flags, "-lggml-base", "-ldl", "-o", library], check=True)
    return library


def main(backend="vulkan", seconds="180"):
    with tempfile.TemporaryDirectory() as folder:
        preload, report = planter(None, folder), Path(folder, "report.json")
        for fault, arch in FAULTS.items():
            command = [sys.executable, "-m", "kvcheck", "run", arch, "--target", "llama.cpp", "--backend", backend]
            command += [
                "--stages",
                "short",
                "--time",
                seconds,
                "--known",
                ROOT / "known/llama.cpp-9222.toml",
                "--out",
                folder,
                "--json",
                report,
            ]
            environment = {**os.environ, "LD_PRELOAD": str(preload), "PLANTED": fault}
            subprocess.run(command, env=environment, capture_output=True, check=False)
            findings = json.loads(report.read_text(encoding="utf-8"))["findings"]
            report.unlink()
            print(f"{fault}: {len(findings)} found", flush=True)
            for each in findings:
                traced = each["on_device"] or "The time ended before it was traced."
                print(f"  {each['title']} {each['message']}. {traced}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
