"""Any tokens as text, for a server that takes only text: a tokenizer in which each token is a letter."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

_FIRST_LETTER = 0x20000


@dataclass(frozen=True)
class Letters:
    names: Mapping[int, str] = field(default_factory=dict)
    """The tokens that the server knows by their spelling, such as the marks round an image."""

    def spell(self, tokens: Sequence[int]) -> str:
        return "".join(self.names.get(id) or chr(_FIRST_LETTER + id) for id in tokens)

    def token_of(self, spelling: str) -> int:
        for id, name in self.names.items():
            if name == spelling:
                return id
        return ord(spelling) - _FIRST_LETTER

    def write_tokenizer(self, folder: Path, n_vocab: int, template: str) -> None:
        """In place of the model's own. It leaves out any other text, such as the line breaks round an image."""
        letters = [self.spell([id]) for id in range(n_vocab)]
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
        tokenizer = {
            "added_tokens": [{"id": id, "content": letter, **flags} for id, letter in enumerate(letters)],
            "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}]},
            "model": {"type": "BPE", "vocab": {letter: id for id, letter in enumerate(letters)}, "merges": []},
        }
        config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
        for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json"):
            (folder / name).unlink(missing_ok=True)  # it may be a link to a real model's
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer), encoding="utf-8")
        (folder / "tokenizer_config.json").write_text(json.dumps(config), encoding="utf-8")
