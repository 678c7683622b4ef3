"""SGLang's own HTTP server, on a CPU and on loopback. Usage: python sglang_server.py MODEL [FLAG...]"""

import multiprocessing
import os
import socket
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

from kvcheck.targets.sglang import host

FLAGS = (
    "--device cpu --dtype float32 --attention-backend torch_native --grammar-backend none --disable-decode-cuda-graph "
    "--max-total-tokens 512 --context-length 256 --max-running-requests 8 --mem-fraction-static 0.9 "
    "--disable-prefill-cuda-graph --enable-cache-report --skip-server-warmup --host 127.0.0.1"
)


def hashed(seeds, positions, columns):
    """For seeded sampling: SGLang's own Triton kernel, in place of its compiled one."""
    import torch
    from sglang.kernels.ops.sampling.murmur_hash import murmur_hash32_kernel

    hashes = torch.empty((len(seeds), len(columns)), dtype=torch.uint32)
    murmur_hash32_kernel[len(seeds), 1](seeds, positions, columns, hashes, *hashes.shape, BLOCK_SIZE=1024)
    return hashes


def main(model, *flags):
    host.load()
    import torch
    from sglang.srt.entrypoints.http_server import launch_server
    from sglang.srt.server_args import prepare_server_args

    torch.ops.sgl_kernel.murmur_hash32_cpu = SimpleNamespace(default=hashed)
    multiprocessing.set_start_method("fork")  # so that its processes inherit the imports
    multiprocessing.set_start_method = lambda *_, **__: None
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory(dir=Path(model).parent) as scratch:
        tempfile.tempdir = scratch
        os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{scratch}/ranks"
        arguments = prepare_server_args(["--model-path", model, "--port", str(port), *FLAGS.split(), *flags])
        launch_server(arguments, launch_callback=lambda: print(f"ready at http://127.0.0.1:{port}", flush=True))


if __name__ == "__main__":
    main(*sys.argv[1:])
