"""Finding a build, naming it, and using only what it has."""

import dataclasses
import re
import sys

import pytest

import kvcheck
from kvcheck.ext.llama_cpp import Build, build_version, find_build, read_header
from kvcheck.models import building, long_tail
from kvcheck.native.names import architecture_names, key_names

SITE = "lib/python3.12/site-packages"


def put(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
        (root / name).chmod(0o755)


@pytest.fixture
def root(tmp_path, monkeypatch):
    """A machine with no llama.cpp but what a test puts here."""
    monkeypatch.delenv("KVCHECK_LLAMA_CPP", raising=False)
    monkeypatch.delenv("CONDA_PREFIX", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "nowhere"))
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    return tmp_path.resolve()


@pytest.mark.parametrize(
    ("library", "header", "given"),
    [
        ("lib/libllama.so", "include/llama.h", "."),
        ("lib/libllama.so", "include/llama.h", "lib/libllama.so"),
        ("lib/libllama.dylib", "include/llama.h", "."),
        ("Library/bin/llama.dll", "Library/include/llama.h", "."),
        ("build/bin/libllama.so", "include/llama.h", "."),
        ("build/bin/libllama.so", "include/llama.h", "build"),
        ("build/bin/Release/llama.dll", "include/llama.h", "."),
        (f"{SITE}/llama_cpp/lib/libllama.so", f"{SITE}/include/llama.h", "."),
        (f"{SITE}/llama_cpp/lib/libllama.so", f"{SITE}/include/llama.h", SITE),
        (f"{SITE}/llama_cpp/lib/libllama.so", f"{SITE}/include/llama.h", f"{SITE}/llama_cpp"),
    ],
)
def test_lib_names_a_prefix_a_source_tree_a_python_environment_or_the_library(root, library, header, given):
    put(root, {library: "", header: ""})
    assert find_build(str(root / given)) == Build(root / library, root / header)


def test_a_build_folder_outside_the_tree_uses_the_header_that_it_was_compiled_from(root):
    cache = f"llama.cpp_SOURCE_DIR:STATIC={root}/src\n"
    put(
        root, {"out/bin/libllama.so": "", "out/CMakeCache.txt": cache, "src/include/llama.h": "", "include/llama.h": ""}
    )
    assert find_build(str(root / "out")).header == root / "src/include/llama.h"


@pytest.mark.parametrize(("folder", "library"), [("bin", "lib/libllama.so"), ("build/bin", "build/bin/libllama.so")])
def test_the_build_is_found_beside_a_linked_llama_cli(root, monkeypatch, folder, library):
    put(root, {f"{folder}/llama-cli": "", library: "", "include/llama.h": "", "links/other": ""})
    (root / "links/llama-cli").symlink_to(root / folder / "llama-cli")
    monkeypatch.setenv("PATH", str(root / "links"))
    assert find_build().library == root / library


@pytest.mark.parametrize("variable", ["CONDA_PREFIX", "KVCHECK_LLAMA_CPP"])
def test_the_build_is_found_through_the_environment(root, monkeypatch, variable):
    put(root, {"lib/libllama.so": "", "include/llama.h": ""})
    monkeypatch.setenv(variable, str(root))
    assert find_build().library == root / "lib/libllama.so"


def test_llama_cpp_python_is_found_without_being_imported(root, monkeypatch):
    put(root, {"llama_cpp/__init__.py": "raise SystemExit", "llama_cpp/lib/libllama.so": "", "include/llama.h": ""})
    monkeypatch.delitem(sys.modules, "llama_cpp")
    monkeypatch.syspath_prepend(root)
    assert find_build().library == root / "llama_cpp/lib/libllama.so"


@pytest.mark.parametrize(
    ("files", "given", "message"),
    [
        ({}, None, "was not found beside llama-cli.*micromamba create"),
        ({}, "absent", "does not exist.*micromamba create"),
        ({"lib/libllama.a": ""}, ".", "no shared llama library.*BUILD_SHARED_LIBS"),
        ({"a/b/lib/libllama.so": ""}, "a/b", "has no llama.h"),
        ({"lib/libllama.so": "", "include/llama.h": "not C at all"}, ".", "llama.h cannot be parsed"),
        ({"lib/libllama.so": "", "include/llama.h": "int llama_eval(void);"}, ".", "older than the llama_memory"),
    ],
)
def test_a_missing_or_unusable_build_says_what_is_wrong(root, files, given, message):
    put(root, files)
    with pytest.raises(kvcheck.UsageError, match=message):
        kvcheck.load_target("llama.cpp", lib=given and root / given)


ARCHIVE = "set(LLAMA_VERSION      1.0.0-dev)\nset(LLAMA_BUILD_COMMIT unknown)\nset(LLAMA_BUILD_NUMBER 0)\n"


def cmake(number):
    return f"set(LLAMA_BUILD_COMMIT 3c585b3)\nset(LLAMA_BUILD_NUMBER {number})\n"


@pytest.mark.parametrize(
    ("library", "files", "version"),
    [
        (
            "lib",
            {"conda-meta/llama.cpp-8646-cpu_0.json": "lib/libllama.so", "lib/cmake/llama/llama-config.cmake": cmake(1)},
            "8646",
        ),
        ("lib", {"lib/cmake/llama/llama-config.cmake": cmake(7001)}, "7001"),
        ("build/bin", {"build/llama-config.cmake": cmake(7002)}, "7002"),
        (
            "build/bin",
            {"build/llama-config.cmake": cmake(7003), "conda-meta/llama.cpp-8646-cpu_0.json": "lib/libllama.so"},
            "7003",
        ),
        ("build/bin", {"build/llama-config.cmake": cmake(1)}, "commit-3c585b3"),
        ("llama_cpp/lib", {"llama_cpp_python-0.3.24.dist-info/METADATA": ""}, "llama-cpp-python-0.3.24"),
        ("llama.cpp-b7005/build/bin", {"llama.cpp-b7005/build/llama-config.cmake": ARCHIVE}, "7005"),
        ("out/bin", {"out/CMakeCache.txt": f"llama.cpp_SOURCE_DIR:STATIC=/llama.cpp-{'3c58' * 10}"}, "commit-3c583c5"),
        ("build/bin", {"build/llama-config.cmake": ARCHIVE}, "1.0.0-dev-sha256-e3b0c442"),
        ("lib", {"lib/libllama.so": "abc"}, "sha256-ba7816bf"),
    ],
)
def test_the_version_comes_from_the_files_around_the_library(root, library, files, version):
    put(root, {f"{library}/libllama.so": "", **files})
    assert build_version(root / library / "libllama.so") == version


def test_the_version_can_come_from_the_name_of_the_library(root):
    put(root, {"lib/libllama.so.0.0.7004": ""})
    (root / "lib/libllama.so").symlink_to("libllama.so.0.0.7004")
    assert build_version(root / "lib/libllama.so") == "7004"


def test_windows_has_ggml_in_libraries_of_its_own(root):
    assert Build(root / "llama.dll", root / "llama.h").ggml("ggml-base") == root / "ggml-base.dll"


@pytest.mark.needs("llama.cpp")
def test_lib_can_be_a_library_whose_version_is_not_ggmls():
    build = find_build(find_build().library)
    assert not build.library.with_name(build.library.name.replace("llama", "ggml-base")).exists()
    assert building.build_model("starcoder2", {"format": "gguf"}, build).rounding == "f16"  # ggml names the ops


@pytest.mark.needs("llama.cpp")
def test_the_build_lists_its_architectures_and_its_keys():
    assert {"llama", "gpt-oss", "bert"} < architecture_names(find_build())
    assert {"block_count", "attention.indexer.top_k"} < key_names(find_build())


def test_a_build_that_lists_no_architectures_is_searched_for_the_recorded_ones(root):
    put(root, {"lib/libllama.so": "olmo2\0bert\0", "include/llama.h": ""})
    assert long_tail.installed("gguf", find_build(root)) == ("olmo2",)


def test_a_web_address_in_a_string_does_not_start_a_comment(root):
    header = """
    #define DEPRECATED(call, hint) call
    DEPRECATED(int old(void), "see https://example.org");  /* it's // old */
    struct after { int field; };  // an "unclosed string
    """
    put(root, {"llama.h": header})
    assert read_header(root / "llama.h").sizeof("struct after") == 4


@pytest.mark.needs("llama.cpp")
def test_what_a_build_lacks_is_neither_drawn_nor_sent(tmp_path):
    real = find_build()
    header = re.sub(r"\b(llama_memory_seq_div|swa_full)\b", r"\1_absent", real.header.read_text())
    put(tmp_path, {"include/llama.h": header})
    (tmp_path / "lib").mkdir()
    for path in real.library.parent.iterdir():
        (tmp_path / "lib" / path.name).symlink_to(path)
    target = kvcheck.load_target("llama.cpp", lib=tmp_path)
    capabilities = target.capabilities(kvcheck.tiny_model("gemma3"), kvcheck.ContextOptions())
    assert "seq_add" in capabilities.ops
    assert "seq_div" not in capabilities.ops
    assert {"kv_unified", "flash_attn", "cache_type", "n_ubatch"} <= capabilities.options.keys()
    assert "swa_full" not in capabilities.options

    case = kvcheck.Case("gemma3", (kvcheck.Decode((kvcheck.Feed((0,), (1, 2)),)), kvcheck.SeqDiv(0, 2)))
    outcome = kvcheck.run_case(target, case)
    assert (outcome.failure, outcome.steps[1].note) == (None, "the target has no seq_div")
    full = dataclasses.replace(case, context=kvcheck.ContextOptions(swa_full=True))
    assert kvcheck.run_case(target, full).unsupported == "this build of llama.cpp has no swa_full"
