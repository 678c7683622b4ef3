"""Models in an engine's own format, and the cache that keeps them."""

import shutil
import threading
from pathlib import Path

import pytest

import kvcheck
from kvcheck.ext import Exporter
from kvcheck.protocols import exporter as module
from kvcheck.protocols.client import PATIENCE
from tests.testkit.test_targets import install

PLUGIN = """
import shutil

import kvcheck
from kvcheck.ext import Exporter


class Exporting(type(kvcheck.load_target("engine"))):
    exporter = Exporter(lambda source, folder: shutil.copy(source / "config.json", folder / "own.json"), ("numpy",))
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/kvcheck/exports"


def copy(source, folder, **options):
    shutil.copy(source / "model.safetensors", folder)


def model(seed=0):
    return kvcheck.tiny_model("llama", seed, n_layer=1)


def test_a_model_is_exported_once_for_each_version_and_set_of_options(tmp_path, monkeypatch):
    def export(version, seed=0, **options):
        install(site := tmp_path / str(len(folders)), "tool", version)
        monkeypatch.syspath_prepend(site)
        folders.append(Exporter(lambda *paths, **_: made.append(copy(*paths)), ("tool",), options).folder(model(seed)))

    folders, made = [], []
    export("1"), export("1"), export("2"), export("1", seed=1), export("1", quick=True)
    assert (folders[0], len(set(folders)), len(made)) == (folders[1], 4, 4)


def test_the_export_that_was_used_longest_ago_makes_room(cache, monkeypatch):
    monkeypatch.setattr(module, "MOST_EXPORTS", 2)
    exporter = Exporter(copy, ("numpy",))
    first, second = exporter.folder(model(0)), exporter.folder(model(1))
    module.os.utime(first, (1, 1))
    module.os.utime(second, (2, 2))
    assert {exporter.folder(model(0)), exporter.folder(model(2))} == set(cache.iterdir())


@pytest.mark.parametrize(
    ("error", "raised", "words"),
    [
        (ValueError("no such layer"), kvcheck.Unsupported, "does not export this model: ValueError: no such layer"),
        (OSError("disk full"), kvcheck.UsageError, "cannot export here: OSError: disk full"),
    ],
)
def test_a_failed_export_leaves_nothing_and_gives_the_tools_reason(cache, tmp_path, error, raised, words):
    def fail(source, folder):
        copy(source, folder)
        raise error

    with pytest.raises(raised, match=words) as caught:
        Exporter(fail, ("numpy",)).save(model(), tmp_path / "out")
    assert (caught.type, [*cache.iterdir()], (tmp_path / "out").exists()) == (raised, [], False)


def test_a_slow_export_is_an_error_of_the_set_up_and_no_hang():
    released, usual = threading.Event(), PATIENCE.set(0.01)
    try:
        with pytest.raises(kvcheck.UsageError, match="which --timeout can raise"):
            Exporter(lambda *_: released.wait(), ("numpy",)).folder(model())
    finally:
        PATIENCE.reset(usual)
        released.set()


def test_a_missing_tool_is_named():
    with pytest.raises(kvcheck.UsageError, match="no-such-tool is not installed"):
        Exporter(copy, ("no-such-tool",)).folder(model())


def test_make_writes_a_targets_own_format(command, tmp_path, monkeypatch):
    install(tmp_path / "site", "exporting", targets={"exporting": "exporting:Exporting"}, exporting=PLUGIN)
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert command("make gemma3 -o out --set format=exporting --set window=5").exit_code == 0
    assert '"sliding_window": 5' in Path("out/own.json").read_text(encoding="utf-8")
    for flags, words in {
        "-o x.gguf --set format=exporting": "is a folder",
        "-o x --dtype f16 --set format=exporting": "in f32",
        "-o out/own.json --set format=exporting": "is a file",
        "-o x --set format=engine": "has no format of its own",
    }.items():
        done = command(f"make llama {flags}")
        assert (done.exit_code, words in done.stderr) == (2, True), done.output
