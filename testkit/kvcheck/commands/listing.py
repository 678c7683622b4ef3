"""`kvcheck list`."""

import json

from kvcheck.commands import PASSED
from kvcheck.report.columns import aligned
from kvengine.ext import Source, architectures


def main(*, as_json: bool) -> int:
    rows = [
        {
            "name": architecture.name,
            "memory": architecture.create_memory(architecture.load_hparams(Source({}))).kind,
            "oracle": "exact",
            "formats": ["gguf", "hf"] if architecture.hf_type else ["gguf"],
        }
        for architecture in architectures()
    ]
    cells = [[str(row["name"]), str(row["memory"]), str(row["oracle"]), ", ".join(row["formats"])] for row in rows]
    print(json.dumps(rows, indent=2) if as_json else aligned([["architecture", "memory", "oracle", "formats"], *cells]))
    return PASSED
