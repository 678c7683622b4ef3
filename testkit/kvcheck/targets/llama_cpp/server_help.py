"""The flags that a build's llama-server has, by its `--help`."""

import functools
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from kvcheck import UsageError

_ENTRY = re.compile(r"^((?:-[\w-]+, +)*--?\w[\w-]*)(.*(?:\n .*)*)", re.MULTILINE)
"""The spellings of a flag, and all that is said up to the next."""


@dataclass(frozen=True)
class Help:
    texts: dict[str, str]
    """By each spelling of a flag: what follows it."""

    def spelling(self, *names: str) -> str | None:
        """The first of these that the build knows."""
        return next((name for name in names if name in self.texts), None)

    def takes_a_value(self, flag: str) -> bool:
        return bool(re.match(r" \S", self.texts[flag]))

    def says(self, flag: str, pattern: str) -> str | None:
        """The pattern's group, if it occurs in what is said of the flag."""
        found = re.search(pattern, " ".join(self.texts.get(flag, "").split()))
        return found and found[1]


@functools.cache
def help_of(program: Path) -> Help:
    done = subprocess.run([program, "--help"], capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise not_started(f"{program.name} exited with status {done.returncode}", done.stderr)
    entries = [(names, text) for names, text in _ENTRY.findall(done.stdout) if "has been removed" not in text]
    return Help({name: text for names, text in entries for name in names.replace(",", " ").split()})


def not_started(how: str, log: str) -> UsageError:
    return UsageError("\n".join((f"{how}, as it started. Its log ends:", *log.splitlines()[-12:])))
