"""A tokenizer in each format's spelling."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kvengine._errors import ModelError
from kvengine._formats import pieces
from kvengine._formats.pieces import BYTE, CONTROL, NORMAL, SENTENCEPIECE, UNKNOWN, USER_DEFINED
from kvengine._formats.sentencepiece import sentencepiece_model
from kvengine._spec.tokenizer import Tokenizer

_ROLES = {"bos": "bos", "eos": "eos", "pad": "padding"}
"""Ours, and GGUF's."""
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def _split_by(digits: str) -> list[dict[str, Any]]:
    pattern = {"Regex": _WORDS.replace("DIGITS", digits)}
    return [
        {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False},
        _BYTE_LEVEL | {"use_regex": False},
    ]


_SPLITTINGS: dict[str, list[dict[str, Any]]] = {
    "gpt-2": [_BYTE_LEVEL],
    "smollm": [{"type": "Digits", "individual_digits": True}, _BYTE_LEVEL],
    "qwen2": _split_by(r"\p{N}"),
    "llama-bpe": _split_by(r"\p{N}{1,3}"),
}
"""By llama.cpp's name, the steps that Hugging Face takes."""


def add_to_gguf(writer: Any, tokenizer: Tokenizer | None) -> None:
    if tokenizer is None:
        writer.add_tokenizer_model("none")
        return
    is_of_pieces = tokenizer.splitting == SENTENCEPIECE
    writer.add_tokenizer_model("llama" if is_of_pieces else "gpt2")
    writer.add_tokenizer_pre("default" if is_of_pieces else tokenizer.splitting)
    writer.add_token_list(tokenizer.tokens)
    writer.add_token_types([_kind_of(tokenizer, id) for id in range(len(tokenizer.tokens))])
    if is_of_pieces:
        writer.add_token_scores(pieces.scores_of(tokenizer))
        writer.add_add_space_prefix(tokenizer.adds_space)
    else:
        writer.add_token_merges(tokenizer.merges)
    for role, key in (*_ROLES.items(), ("unknown", "unknown")):
        if (id := getattr(tokenizer, role)) is not None:
            writer.add_uint32(f"tokenizer.ggml.{key}_token_id", id)
    writer.add_add_bos_token(tokenizer.adds_bos)
    writer.add_chat_template(tokenizer.chat_template)


def _kind_of(tokenizer: Tokenizer, id: int) -> int:
    if id == tokenizer.unknown:
        return UNKNOWN
    if tokenizer.splitting == SENTENCEPIECE and pieces.is_a_byte(tokenizer.tokens[id]):
        return BYTE
    return CONTROL if id in tokenizer.special else NORMAL


def special_ids(tokenizer: Tokenizer | None) -> dict[str, int | None]:
    """For config.json, whose defaults would lie outside a tiny vocabulary."""
    return {f"{role}_token_id": getattr(tokenizer, role, None) for role in _ROLES}


def add_to_folder(folder: Path, tokenizer: Tokenizer | None) -> None:
    if tokenizer is None:
        return
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    numbered = list(enumerate(tokenizer.tokens))
    model: dict[str, Any] = {"type": "BPE", "vocab": {text: i for i, text in numbered}, "merges": tokenizer.merges}
    if tokenizer.splitting == SENTENCEPIECE:
        model["byte_fallback"] = True
    if tokenizer.unknown is not None:
        model["unk_token"] = tokenizer.tokens[tokenizer.unknown]
    ids = {role: id for role in _ROLES if (id := getattr(tokenizer, role)) is not None}
    files: dict[str, Any] = {
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [{"id": i, "content": text, **flags} for i, text in numbered if i in tokenizer.special],
            **_steps_of(tokenizer),
            "model": model,
        },
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            **{f"{role}_token": tokenizer.tokens[id] for role, id in ids.items()},
            "add_bos_token": tokenizer.adds_bos,
            "add_prefix_space": False,
            "chat_template": tokenizer.chat_template or None,
            "model_input_names": ["input_ids", "attention_mask"],
        },
        "generation_config.json": special_ids(tokenizer),
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")
    if content := sentencepiece_model(tokenizer):
        (folder / "tokenizer.model").write_bytes(content)


def _steps_of(tokenizer: Tokenizer) -> dict[str, Any]:
    if tokenizer.splitting == SENTENCEPIECE:
        steps = pieces.steps_of(tokenizer)
    else:
        splitters = _SPLITTINGS[tokenizer.splitting]
        splitter = splitters[0] if len(splitters) == 1 else {"type": "Sequence", "pretokenizers": splitters}
        steps = {"pre_tokenizer": splitter, "decoder": _BYTE_LEVEL}
    if tokenizer.adds_bos and tokenizer.bos is not None:
        steps["post_processor"] = _putting_first(tokenizer.tokens[tokenizer.bos], tokenizer.bos)
    return steps


def _putting_first(token: str, id: int) -> dict[str, Any]:
    first = {"SpecialToken": {"id": token, "type_id": 0}}
    one, other = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    special = {token: {"id": token, "ids": [id], "tokens": [token]}}
    return {
        "type": "TemplateProcessing",
        "single": [first, one],
        "pair": [first, one, other],
        "special_tokens": special,
    }


def read_tokenizer(path: Path, n_vocab: int) -> Tokenizer | None:
    """That of a model's file or folder, if it is SentencePiece's BPE, or has a splitting that both formats know."""
    try:
        return _of_folder(path, n_vocab) if path.is_dir() else _of_gguf(path)
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise ModelError(f"the tokenizer of {path} cannot be read: {type(error).__name__}: {error}") from None


def _of_gguf(path: Path) -> Tokenizer | None:
    import gguf

    fields = gguf.GGUFReader(path).fields
    keys = {name.rpartition(".")[2]: fields[name].contents() for name in fields if name.startswith("tokenizer.")}
    is_of_pieces = keys.get("model") == "llama"
    if not is_of_pieces and (keys.get("model") != "gpt2" or keys.get("pre") not in _SPLITTINGS):
        return None
    kinds = keys.get("token_type", ())
    special = frozenset(i for i, kind in enumerate(kinds) if kind in (UNKNOWN, CONTROL, USER_DEFINED))
    return Tokenizer(
        tuple(keys["tokens"]),
        pieces.merges_of(keys["tokens"], keys["scores"], special) if is_of_pieces else tuple(keys["merges"]),
        special,
        **{role: keys.get(f"{key}_token_id") for role, key in _ROLES.items()},
        chat_template=keys.get("chat_template", ""),
        splitting=SENTENCEPIECE if is_of_pieces else keys["pre"],
        adds_bos=keys.get("add_bos_token", is_of_pieces),
        adds_space=keys.get("add_space_prefix", is_of_pieces),
        unknown=keys.get("unknown_token_id"),
    )


def _of_folder(folder: Path, n_vocab: int) -> Tokenizer | None:
    def read(name: str) -> Any:
        return json.loads((folder / name).read_bytes()) if (folder / name).is_file() else {}

    file, config = read("tokenizer.json"), read("tokenizer_config.json")
    is_of_pieces = file.get("model", {}).get("byte_fallback")
    splitting = SENTENCEPIECE if is_of_pieces else _splitting_of(file.get("pre_tokenizer") or {})
    if splitting is None or file["model"].get("type", "BPE") != "BPE":
        return None
    added = {each["content"]: each["id"] for each in file.get("added_tokens", ())}
    ids = {**file["model"]["vocab"], **added}
    texts = {id: text for text, id in ids.items()}
    named = {role: config.get(f"{role}_token") for role in _ROLES}
    template = folder / "chat_template.jinja"
    return Tokenizer(
        tuple(texts.get(id, f"<|spare_{id}|>") for id in range(n_vocab)),
        tuple(each if isinstance(each, str) else " ".join(each) for each in file["model"]["merges"]),
        frozenset((*added.values(), *(id for id in range(n_vocab) if id not in texts))),
        **{role: ids.get(name["content"] if isinstance(name, dict) else name) for role, name in named.items()},
        chat_template=template.read_text(encoding="utf-8") if template.is_file() else _default_template(config),
        splitting=splitting,
        adds_bos=bool(config.get("add_bos_token", '"SpecialToken"' in json.dumps(file.get("post_processor")))),
        adds_space=pieces.adds_a_space(file),
        unknown=ids.get(file["model"].get("unk_token")),
    )


def _splitting_of(splitter: Mapping[str, Any]) -> str | None:
    def gist(steps: list[Any]) -> list[Any]:
        return [(step.get("type"), step.get("pattern")) for step in steps]

    found = gist(splitter.get("pretokenizers", [splitter]))
    return next((name for name, steps in _SPLITTINGS.items() if gist(steps) == found), None)


def _default_template(config: Mapping[str, Any]) -> str:
    template = config.get("chat_template") or ""
    return template if isinstance(template, str) else str(template[0]["template"])
