"""The runner's cache of encoded images [worker/gpu/mm/encoder_cache.py, encoder_runner.py]."""

from typing import Any

from kvcheck.ext import Breach
from kvcheck.targets.vllm.memory import RunnerRow


class Encoder:
    def __init__(self) -> None:
        self._encoded: set[str] = set()
        self._features: dict[str, list[Any]] = {}
        self._pixels: dict[tuple[str, int], object] = {}

    def update(self, output: Any) -> None:
        self._encoded.difference_update(output.free_encoder_mm_hashes)
        for new in output.scheduled_new_reqs:
            self._features[new.req_id] = new.mm_features
            self._pixels.update({(new.req_id, i): feature.data for i, feature in enumerate(new.mm_features)})
        for id, updates in getattr(output, "encoder_input_updates", {}).items():
            self._pixels.update({(id, i): data for i, data in updates.items()})
        for id, indices in output.scheduled_encoder_inputs.items():
            self._encoded.update(self._features[id][i].identifier for i in indices if self._pixels[id, i] is not None)

    def gather(self, id: str, row: RunnerRow) -> None:
        for feature in self._features[id]:
            start, length = feature.mm_position.offset, feature.mm_position.length
            if start < row.stop and row.start < start + length and feature.identifier not in self._encoded:
                detail = f"Request {row.text.query.id} needs the one at position {start}."
                raise Breach("an image is not in the encoder's cache", detail, row.text.query.id)
