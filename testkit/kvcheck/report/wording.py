"""A finding in one sentence, for a reader who knows the engine and not kvcheck."""

from collections.abc import Sequence

from kvcheck.cases.case import ServerOptions
from kvcheck.cases.operation import Batching
from kvcheck.findings.finding import Finding

STEPS = {
    "seq_rm": "a removal",
    "seq_rm all": "a removal from all sequences",
    "seq_cp": "a copy",
    "seq_keep": "keeping one sequence",
    "seq_add": "a shift",
    "seq_div": "a division of positions",
    "clear": "clearing the memory",
    "save": "saving a sequence",
    "save all": "saving the context",
    "partial save": "saving a checkpoint",
    "device save": "saving on the device",
    "file save": "saving to a file",
    "load": "loading a sequence",
    "load all": "loading the context",
    "damaged load": "loading a truncated snapshot",
    "flipped load": "loading a snapshot with a bit flipped",
    "padded load": "loading a snapshot that is too long",
    "relay": "passing the snapshot through another context",
    "shared decode": "a token for several sequences",
    "image": "an image",
    "decode_unplaced": "a decode without positions",
    "decode_aborted": "an aborted decode",
    "forked request": "a request with several completions",
    "adapted request": "a request with an adapter",
    "request with an image": "a request with an image",
    "uncached request": "a request that may reuse nothing",
    "sampled request": "a request that samples",
    "bare continuation": "a request that goes on from an answer and adds nothing",
    "abort": "aborting a request",
    "save_slot": "saving a slot",
    "restore_slot": "restoring a slot",
    "erase_slot": "erasing a slot",
    "reset": "resetting the cache",
}
"""By the labels of operations."""
_BATCHES = {
    Batching.MULTI_TOKEN: "a batch of several tokens",
    Batching.MULTI_SEQUENCE: "a batch for several sequences",
    Batching.CONCURRENT: "a request that overlaps with another",
}


def sentence(finding: Finding) -> str:
    """What a fault needs and does, whatever the architecture."""
    pattern = finding.pattern
    steps = [STEPS.get(label, label) for label in dict.fromkeys(each.partition("|")[0] for each in pattern.ops)]
    if pattern.batching:
        steps.append(_BATCHES[pattern.batching])
    if not steps:
        steps.append("a request" if isinstance(finding.case.context, ServerOptions) else "a decode")
    words = [", then ".join(steps) + ("," if len(steps) > 1 else "")]
    if finding.flaky:
        words.append("sometimes")
    words.append(finding.failure.kind.effect)
    when = {name: value for name, value in pattern.when.items() if name != "format"}
    if settings := [name if value == "*" else f"{name}={value}" for name, value in when.items()]:
        words.insert(0, f"with {in_words(settings)},")
    if finding.only_on:
        words.insert(0, f"only on {finding.only_on.device},")
    text = " ".join(words)
    return f"{text[0].upper()}{text[1:]}."


def in_words(names: Sequence[str], most: int = 8) -> str:
    """As in "a, b and c"."""
    if len(names) > most:
        names = [*names[: most - 2], f"{len(names) - most + 2} more"]
    return " and ".join(filter(None, (", ".join(names[:-1]), *names[-1:])))


def counted(n: int, noun: str) -> str:
    return f"{n:,} {noun}" if n == 1 else f"{n:,} {noun}s"
