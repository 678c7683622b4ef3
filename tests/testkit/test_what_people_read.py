"""The terminal's report, a finding's first sentence, and the top of the HTML page."""

import re
from collections import Counter
from pathlib import Path

import pytest

import kvcheck
from kvcheck.cases.operation import KINDS
from kvcheck.report.brief import describe_briefly
from kvcheck.report.contents import Report
from kvcheck.report.html import as_html
from kvcheck.report.wording import STEPS, sentence
from tests.testkit import adapters


def test_a_pass_is_one_screen_that_ends_in_its_verdict(command):
    lines = command("run --examples 2 --length 4 --in-process").stdout.splitlines()
    assert (len(lines) <= 20, max(map(len, lines)) <= 120, lines[-1].startswith("passed: ")) == (True, True, True)
    assert not [line for line in lines if "never tried" in line or "───" in line]


def test_a_pass_stays_one_screen_however_much_was_left_out():
    result = kvcheck.check("engine", "llama", examples=2)
    result.unsupported = Counter({f"reason {i} " * 40: 0 for i in range(30)})
    lines = describe_briefly(Report("engine", "1" * 300, 0, [result]))
    assert (len(lines), max(map(len, lines)) <= 120, "--verbose" in lines[-1]) == (19, True, True)


def test_verbose_adds_the_tables_and_still_ends_in_the_verdict(command):
    output = command("run llama --examples 2 --in-process --verbose").stdout
    assert ("operations checked" in output, "never tried" in output, "shared" in output) == (True, True, True)
    assert output.splitlines()[-1].startswith("passed: ")


def test_every_operation_has_its_words():
    assert {label for kind in KINDS.values() for label in kind.labels()} - {"decode"} <= STEPS.keys()


@pytest.mark.parametrize(
    ("target", "words"),
    [
        (adapters.WrongAfterCopy, "A copy gives wrong logits."),
        (adapters.AlwaysFull, "A decode is refused, though it is valid."),
    ],
)
def test_a_finding_opens_with_a_sentence(target, words):
    with pytest.raises(kvcheck.CheckFailed) as raised:
        kvcheck.check(target(), "llama", stages="drawn")
    assert str(raised.value).startswith(f"{words}\n")
    assert sentence(raised.value.result.findings[0]) == words


def test_the_page_shows_no_green_for_ten_cases(command):
    command("run llama mamba2 --examples 10 --length 2 --in-process --html r.html")
    page = Path("r.html").read_text(encoding="utf-8")
    assert ('class="passed"' in page, "Too few cases ran on llama and mamba2" in page) == (False, True)


def test_the_page_says_at_the_top_that_the_run_was_cut_short():
    result = kvcheck.check("engine", "mamba2", examples=50, length=1)
    whole, cut = (as_html(Report("engine", "1", 0, [result], interrupted=each)) for each in (False, True))
    assert re.search(r'</h1><p class="passed">', whole)
    assert re.search(r'</h1><p class="warning">The run was cut short', cut)
