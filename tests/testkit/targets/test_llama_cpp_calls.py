"""Every memory call of `llama.h` is made, by the session and by a reproducer, in the pinned build and the newest."""

import multiprocessing
import subprocess
from concurrent.futures import ProcessPoolExecutor

import pytest

import kvcheck
from kvcheck.ext.llama_cpp import Library, find_build, read_header
from kvcheck.targets.llama_cpp.interface import Interface
from tests.every_call import EVERY_CALL


def run_every_call(lib, folder):
    """In a process of its own. Returns the functions that were called, and the command of the C program."""
    called, inner = set(), Library.__getattr__
    Library.__getattr__ = lambda self, name: called.add(name) or inner(self, name)
    target, case = kvcheck.load_target("llama.cpp", lib=lib), kvcheck.Case("llama", EVERY_CALL)
    outcome = kvcheck.run_case(target, case)
    assert (outcome.failure, outcome.unsupported, outcome.sent) == (None, None, outcome.steps)
    return called, target.reproducer(case, outcome, folder)


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=pytest.mark.needs(name)) for name in ("llama.cpp", "newest-llama.cpp")],
)
def ran(request, newest_llama_cpp, tmp_path_factory):
    build = find_build(newest_llama_cpp if request.param == "newest-llama.cpp" else None)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        called, command = pool.submit(run_every_call, build.library, folder := tmp_path_factory.mktemp("c")).result()
    return Interface.of(build.header, read_header(build.header)), called, command, folder


def test_each_memory_function_of_the_header_is_called_or_excused(ran):
    interface, called, _, _ = ran
    assert "llama_state_seq_set_data_ext" in interface.memory_calls
    assert (interface.memory_calls - called, interface.unused) == (set(), [])
    assert ("llama_process" in called) == interface.has_process


@pytest.mark.needs("cc")
@pytest.mark.parametrize("compiler", ["cc", "c++ -x c++"])
def test_a_program_with_every_call_compiles_without_a_warning_and_passes(ran, compiler):
    interface, _, command, folder = ran
    assert [name for name in interface.memory_calls if f"{name}(" not in (folder / "repro.c").read_text()] == []
    command = command.replace("cc ", f"{compiler} -Wall -Wextra -Wpedantic -Werror ", 1)
    result = subprocess.run(command, shell=True, cwd=folder, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.needs("llama.cpp")
def test_a_function_that_a_later_header_adds_is_reported_as_untried(tmp_path):
    (header := tmp_path / "llama.h").write_text(find_build().header.read_text() + "void llama_memory_seq_swap(void);")
    assert Interface.of(header, read_header(find_build().header)).unused == ["llama_memory_seq_swap"]
