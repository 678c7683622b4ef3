"""What a report says of devices: where the cache lay, and whether a fault is the device's."""

from collections import Counter
from collections.abc import Iterator

from kvcheck.findings.finding import Finding
from kvcheck.report.contents import Report
from kvcheck.report.scope import describe_scope
from kvcheck.report.wording import counted


def describe_run(report: Report) -> list[str]:
    """Its scope in full, with the devices after the subject."""
    subject, *rest = describe_scope(report)
    return [subject, *describe_places(report), *rest]


def describe_places(report: Report) -> Iterator[str]:
    if places := sum((result.cache_on for result in report.results), Counter()):
        shares = [f"{devices} in {counted(n, 'case')}" for devices, n in places.most_common()]
        yield f"The cache lay on {'; on '.join(shares)}."


def describe_device(finding: Finding) -> str:
    if (note := finding.on_device) is None:
        return ""
    if note.on_cpu_too is None:
        if finding.flaky:
            return f"It was found on {note.device}, and comes too rarely to say whether the CPU has it."
        return f"It was found on {note.device}. The CPU cannot run it, or fails in another way."
    if note.on_cpu_too:
        return f"It was found on {note.device}, and the CPU has it too."
    words = [f"It comes only on {note.device}: the CPU passes."]
    if note.needs_past:
        words.append("It needs a past, and so is a fault of the cache, or of what reads it.")
    else:
        words.append("It shows without a past, and so is no fault of the cache: look at the kernels and the driver.")
    if note.switch:
        words.append(f"{note.switch}=1 cures it.")
    elif note.n_switches:
        words.append(f"None of the backend's {note.n_switches} switches cures it.")
    return " ".join(words)
