"""`kvcheck list`."""

import dataclasses
import json

from kvcheck.commands import PASSED
from kvcheck.models.listing import listings, missing_libraries
from kvcheck.native.build import find_build
from kvcheck.report.columns import aligned


def main(*, as_json: bool, lib: str | None) -> int:
    build = find_build(lib) if lib else None
    rows = listings(build)
    if as_json:
        print(json.dumps([dataclasses.asdict(row) for row in rows], indent=2))
    else:
        cells = [(row.name, row.memory, row.oracle, ", ".join(row.formats)) for row in rows]
        print(aligned([("architecture", "memory", "oracle", "formats"), *cells]))
        for library, how in missing_libraries(build).items():
            print(f"More come with {library}: {how}")
    return PASSED
