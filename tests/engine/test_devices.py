import inspect
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from typer.testing import CliRunner

from kvcheck.cli import app
from kvengine import BackendError, Traffic
from kvengine.ext import SIMULATED_FUNCTIONS, SIMULATED_METHODS, get_backend, simulated_backend, to_backend

HOST = np.ones(3, np.float32)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda xp, x: x + HOST,
        lambda xp, x: HOST + x,
        lambda xp, x: xp.add(x, x, out=HOST.copy()),
        lambda xp, x: xp.concatenate((x, HOST)),
        lambda xp, x: xp.exp(HOST),
        lambda xp, x: np.exp(x),
        lambda xp, x: np.sum(x),
        lambda xp, x: np.asarray(x),
        lambda xp, x: float(x.sum()),
        lambda xp, x: bool(x[0] > 0),
        lambda xp, x: list(x),
        lambda xp, x: x[np.arange(2)],
        lambda xp, x: x[[0, 1]],
        lambda xp, x: x[x > 0],
        lambda xp, x: x.__setitem__(slice(None), HOST),
        lambda xp, x: x + to_backend(simulated_backend("other"), HOST),
        lambda xp, x: xp.add(x, x, where=True),
        lambda xp, x: x.sum(initial=1),
        lambda xp, x: x[::2].set(HOST[:2]),
    ],
)
def test_the_simulated_device_refuses_mixing_and_implicit_transfers(misuse):
    device = simulated_backend()
    with pytest.raises(BackendError):
        misuse(device.xp, to_backend(device, HOST))


def test_the_simulated_device_has_its_own_buffers_and_counts_work():
    device, values = simulated_backend(), HOST.copy()
    x = to_backend(device, values)
    values[:] = 7
    assert device.download((x.reshape(3, 1)[1:] * 2).sum()) == 4
    used = device.traffic()
    assert (used.launches, used.uploads, used.downloads) == (2, 1, 1)
    assert not hasattr(device.xp, "einsum")


FORKING = """
import os
import numpy as np
from kvengine import BackendError
from kvengine.ext import simulated_backend, to_backend

def in_a_fork(action):
    if not (pid := os.fork()):
        try:
            action()
            print("works", flush=True)
        except BackendError as error:
            print(error, flush=True)
        os._exit(0)
    os.waitpid(pid, 0)

host = np.ones(3)
in_a_fork(lambda: to_backend(simulated_backend(), host) * 2)
x = to_backend(simulated_backend(), host)
for action in (lambda: x * 2, x.get, lambda: x.set(host), simulated_backend):
    in_a_fork(action)
print((x * 2).get().sum())
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_the_simulated_device_works_in_a_fork_only_if_it_was_not_started_before():
    fresh, *inherited, parent = subprocess.check_output([sys.executable, "-c", FORKING], text=True).splitlines()
    assert (fresh, parent) == ("works", "6.0")
    assert ["started before this process was forked" in line for line in inherited] == [True] * 4


def test_workers_check_cases_on_a_device(backend, tmp_path):
    command = [sys.executable, "-m", "kvcheck", "run", "llama", "--backend", backend, "--jobs", "2", "--examples", "4"]
    output = subprocess.check_output([*command, "--verbose"], text=True, cwd=tmp_path, stderr=subprocess.STDOUT)
    assert re.search(r"llama +kv +[1-9]\d* .* passed", output), output
    assert "skipped" not in output


def parameters(function):
    """Cython puts a method's signature at the start of its docstring."""
    try:
        return list(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        return re.findall(r"(\w+)(?:=[^,]*)?(?:,|$)", re.search(r"\((.*)\)", function.__doc__)[1])


@pytest.mark.needs("cupy")
def test_cupy_has_every_simulated_function_and_argument():
    import cupy

    for name, (n_positional, keywords) in SIMULATED_FUNCTIONS.items():
        function = getattr(cupy, name)
        if isinstance(function, cupy.ufunc):
            assert (function.nin, keywords) == (n_positional, ("out",)), name
        elif name == "matmul":  # a generalised ufunc, whose arguments are in its docs only
            assert "out" in function.__doc__
        else:
            assert set(keywords) <= set(parameters(function)[n_positional:]), name
    for name, (_, keywords) in SIMULATED_METHODS.items():
        assert set(keywords) <= set(parameters(getattr(cupy.ndarray, name))), name
    array = to_backend(simulated_backend(), HOST)
    public = {
        name
        for name in vars(type(array))
        if name not in vars(object) and name[:2] == "__" and callable(getattr(array, name, None))
    }
    assert {"get", "set", "T", "nbytes", *public} - set(dir(cupy.ndarray)) <= {"__getattr__", "__index__"}


def test_cuda_without_cupy_says_so(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(BackendError, match=r"needs CuPy, which is missing.*pip install '\.\[cuda12\]'"):
        get_backend("cuda")


@pytest.mark.needs("cupy")
def test_cuda_without_a_device_says_so(monkeypatch):
    import cupy

    def no_device():
        raise cupy.cuda.runtime.CUDARuntimeError(100)

    monkeypatch.setattr(cupy.cuda.runtime, "memGetInfo", no_device)
    with pytest.raises(BackendError, match="a CUDA device is missing"):
        get_backend("cuda")


@pytest.fixture
def working_cupy(monkeypatch):
    """The simulated device in CuPy's place, with as much of its runtime as the backend asks for."""
    xp = simulated_backend().xp
    xp.cuda = SimpleNamespace(runtime=SimpleNamespace(memGetInfo=lambda: (2**30, 2**30)))
    xp.get_default_memory_pool = lambda: SimpleNamespace(free_bytes=lambda: 0)
    monkeypatch.setitem(sys.modules, "cupy", xp)
    return xp


def test_the_probe_is_not_counted_as_traffic(working_cupy):
    assert get_backend("cuda").traffic() == Traffic()


@pytest.mark.parametrize(
    ("part", "error", "what"),
    [
        ("fuse", RuntimeError("Failed to find CUDA headers"), "compile a kernel"),
        ("fuse", OSError("libnvrtc.so.12: cannot open shared object file"), "compile a kernel"),
        ("matmul", ImportError("libcublas.so.12: cannot open shared object file"), "multiply matrices"),
    ],
)
def test_cuda_without_the_toolkit_says_so_and_gives_the_remedy(part, error, what, working_cupy):
    def missing(*args, **kwargs):
        raise error

    setattr(working_cupy, part, missing)
    with pytest.raises(BackendError, match=rf"cannot {what}.*{error}.*Toolkit.*pip install '\.\[cuda13\]'"):
        get_backend("cuda")
    done = CliRunner().invoke(app, ["run", "--backend", "cuda"])
    assert (done.exit_code, "Toolkit" in done.stderr) == (2, True)


def test_tf32_is_refused(monkeypatch):
    monkeypatch.setenv("CUPY_TF32", "1")
    with pytest.raises(BackendError, match="CUPY_TF32"):
        get_backend("cuda")
