"""A sample of the planted faults. `tools/run score` runs them all, over many seeds."""

import re
from pathlib import Path

import pytest

import kvcheck
import kvengine
from tools.faults.mutants import mutants
from tools.faults.planting import EXAMPLES, HERE, edited, hunt, read_faults
from tools.mutate import read_harmless

FAULTS = read_faults()
SAMPLE = [
    "shift-overwrites-pending",
    "shift-uses-global-base",
    "window-one-too-wide",
    "continuation-starts-from-zero",
    "ring-reads-to-cursor",
    "rewind-into-evicted",
    "rollback-keeps-the-state",
    "padding-enters-the-state",
    "shift-in-place-when-shared",
    "last-cell-is-never-used",
    "half-a-batch-stays",
    "save-overtakes-a-shift",
    "inclusive-end",
    "scattered-rows-close-up",
    "one-token-too-many-is-selected",
    "split-image-starts-again-in-the-corner",
]


@pytest.mark.parametrize("name", SAMPLE)
def test_a_planted_fault_is_caught_shrunk_and_explained(name):
    [found] = hunt(FAULTS[name], [("shrink", 0)])
    assert found is not None
    assert found["length"] <= 6
    if found["kind"] == "wrong logits":
        assert re.match(FAULTS[name].cause or "", found["explanation"])
    if FAULTS[name].file not in EXAMPLES:
        assert kvcheck.replay(kvcheck.parse_case(found["case"])).failure is None  # so the edit is to blame


def test_every_fault_still_applies_to_the_source():
    others = [fault for name in ("held_out", "sizes", "blind") for fault in read_faults(f"{name}.toml").values()]
    for fault in (*FAULTS.values(), *others):
        folder = HERE / "examples" if fault.file in EXAMPLES else Path(kvengine.__file__).parent.parent
        compile(edited((folder / fault.file).read_text(encoding="utf-8"), fault), fault.name, "exec")
    assert len({fault.kind for fault in FAULTS.values()}) == 29


def test_every_harmless_mutant_still_exists():
    assert read_harmless().keys() <= {(mutant.file, mutant.change) for mutant in mutants()}


@pytest.mark.parametrize(("target", "arch"), EXAMPLES.values())
def test_the_example_targets_pass_without_a_fault(target, arch, monkeypatch):
    monkeypatch.syspath_prepend(HERE / "examples")
    assert kvcheck.check(target, arch, examples=6).tally.n_decodes > 20
