"""Two of llama.cpp's RPC servers, on loopback. A reproducer gets a copy of this file, so it needs only Python.

As a program: `python rpc.py RPC_SERVER COMMAND...` runs the command, with the servers' addresses in $LLAMA_ARG_RPC.
"""

import os
import socket
import subprocess
import sys
import time

_ATTEMPTS = 3
_PATIENCE = 30


def start_servers(program: str, lifeline: int, stderr: int | None = None) -> list[str]:
    """Returns their addresses. They end when the other end of the pipe `lifeline` closes, however that comes."""
    os.environ["GGML_RPC_NO_COMM"] = "1"  # else a split by tensor has one listen for the other, on every interface
    return [_start(program, lifeline, stderr) for _ in range(2)]


def _start(program: str, lifeline: int, stderr: int | None) -> str:
    """The server takes no port 0, so another program may get in between our choice of a port and its use."""
    for _ in range(_ATTEMPTS):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            host, port = probe.getsockname()
        command = [program, "--host", host, "--port", str(port), "--threads", "1"]
        server = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=stderr)
        guard = subprocess.Popen(["sh", "-c", f"read _; kill -9 {server.pid}"], stdin=lifeline)
        deadline = time.monotonic() + _PATIENCE
        while server.poll() is None and time.monotonic() < deadline:
            with socket.socket() as client:
                if client.connect_ex((host, port)) == 0:
                    return f"{host}:{port}"
            time.sleep(0.005)
        for process in (guard, server):
            process.kill()
            process.wait()
    raise OSError(f"{program} does not start listening")


if __name__ == "__main__":
    theirs, ours = os.pipe()
    os.environ["LLAMA_ARG_RPC"] = ",".join(start_servers(sys.argv[1], theirs))
    os.set_inheritable(ours, True)
    os.execvp(sys.argv[2], sys.argv[2:])
