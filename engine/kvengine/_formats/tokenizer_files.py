"""A tokenizer in each format's spelling."""

import json
from pathlib import Path
from typing import Any

from kvengine._spec.tokenizer import Tokenizer

_NORMAL, _CONTROL = 1, 3


def add_to_gguf(writer: Any, tokenizer: Tokenizer | None) -> None:
    writer.add_tokenizer_model("none" if tokenizer is None else "gpt2")
    if tokenizer is None:
        return
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokenizer.tokens)
    writer.add_token_types([_NORMAL if i < tokenizer.n_ordinary else _CONTROL for i in range(len(tokenizer.tokens))])
    writer.add_token_merges(tokenizer.merges)
    writer.add_bos_token_id(tokenizer.bos)
    writer.add_eos_token_id(tokenizer.eos)
    writer.add_pad_token_id(tokenizer.pad)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer.chat_template)


def special_ids(tokenizer: Tokenizer | None) -> dict[str, int | None]:
    """For config.json, whose defaults would lie outside a tiny vocabulary."""
    return {f"{name}_token_id": getattr(tokenizer, name, None) for name in ("bos", "eos", "pad")}


def add_to_folder(folder: Path, tokenizer: Tokenizer | None) -> None:
    if tokenizer is None:
        return
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    numbered = list(enumerate(tokenizer.tokens))
    files: dict[str, Any] = {
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [{"id": i, "content": text, **flags} for i, text in numbered[tokenizer.n_ordinary :]],
            "pre_tokenizer": byte_level,
            "decoder": byte_level,
            "model": {"type": "BPE", "vocab": {text: i for i, text in numbered}, "merges": tokenizer.merges},
        },
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            **{f"{name}_token": tokenizer.tokens[getattr(tokenizer, name)] for name in ("bos", "eos", "pad")},
            "chat_template": tokenizer.chat_template,
            "model_input_names": ["input_ids", "attention_mask"],
        },
        "generation_config.json": special_ids(tokenizer),
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")
