"""Operations as C statements, making the same calls as the driver and the session."""

import itertools
import textwrap
from collections.abc import Iterator, Mapping, Sequence

from kvcheck import (
    AbortedDecode,
    Clear,
    ContextOptions,
    Decode,
    History,
    Load,
    Relay,
    Save,
    SeqAdd,
    SeqCp,
    SeqDiv,
    SeqKeep,
    SeqRm,
    UnplacedDecode,
)
from kvcheck.ext import Operation, batch_of, follow_up
from kvcheck.targets.llama_cpp.cache_types import GGML_TYPES
from kvcheck.targets.llama_cpp.interface import Interface
from kvcheck.targets.llama_cpp.session import PROMPT, c_range, state_call

_SPELLINGS: Mapping[str, Mapping[int, str]] = {
    **{name: {n: f"GGML_TYPE_{kind.upper()}" for kind, n in GGML_TYPES.items()} for name in ("type_k", "type_v")},
    **{name: {0: "false", 1: "true"} for name in ("kv_unified", "swa_full", "flash_attn", "offload_kqv")},
    "flash_attn_type": {0: "LLAMA_FLASH_ATTN_TYPE_DISABLED", 1: "LLAMA_FLASH_ATTN_TYPE_ENABLED"},
}


def statements(
    interface: Interface, history: History, op: Operation, context: str = "ctx", *, accepted: bool = True
) -> Iterator[str]:
    """Where a call can refuse, the program checks that it does so exactly if `accepted` is false."""
    memory = "mem" if context == "ctx" else f"llama_get_memory({context})"

    def call(name: str, *arguments: int | None) -> str:
        return f"llama_memory_{name}({memory}, {_listed(c_range(*arguments))})"

    match op:
        case Decode():
            yield from _batch(history, op)
            yield f"CHECK({send(interface, context, op)} {'==' if accepted else '!='} 0);"
        case SeqRm(seq, p0, p1):
            yield f"CHECK({'' if accepted else '!'}{call('seq_rm', seq, p0, p1)});"
        case SeqCp(src, dst, p0, p1):
            if src != dst:
                yield f"CHECK({call('seq_rm', dst, None, None)});"
            yield f"{call('seq_cp', src, dst, p0, p1)};"
        case SeqKeep(seq):
            yield f"{call('seq_keep', seq)};"
        case SeqAdd(seq, amount, p0, p1) | SeqDiv(seq, amount, p0, p1):
            yield f"CHECK({'' if accepted else '!'}llama_memory_can_shift({memory}));"
            if accepted:
                yield f"{call(op.name, seq, p0, p1, amount)};"
        case Clear(data):
            yield f"llama_memory_clear({memory}, {str(data).lower()});"
        case Save():
            yield from _save(op, context, accepted=accepted)
        case Load():
            yield from _load(op, history.origins[op.slot].save, context, accepted=accepted)
            if accepted and (edit := follow_up(history, op)):
                yield from statements(interface, history, edit, context)
        case Relay():
            there, load, save = history.detour(op)
            lines = ["struct llama_context_params others = params;"]
            lines += assignments(interface, there.options, history.options, "others")
            lines += ["struct llama_context * other = llama_init_from_model(model, others);"]
            lines += statements(interface, there, load, "other", accepted=accepted)
            lines += statements(interface, there, save, "other") if accepted else ()
            yield from ("{", *(f"    {line}" for line in (*lines, "llama_free(other);")), "}")


def send(interface: Interface, context: str = "ctx", op: Decode | None = None) -> str:
    """The call that decodes the batch."""
    if isinstance(op, AbortedDecode):
        return f"abort_and_resume({context}, {op.after})"
    if op and op.image:
        return f"{'process' if interface.has_process else 'decode'}_image({context})"
    if isinstance(op, UnplacedDecode):
        return f"decode({context}, NULL)"
    return f"process({context})" if interface.has_process else f"decode({context}, pos)"


def assignments(
    interface: Interface, options: ContextOptions, old: ContextOptions | None = None, params: str = "params"
) -> Iterator[str]:
    """Of the fields that differ from those for the `old` options."""
    before = interface.context_fields(old) if old else {}
    for name, value in interface.context_fields(options).items():
        if value != before.get(name):
            yield f"{params}.{name} = {_SPELLINGS.get(name, {}).get(value, value)};"


def _save(op: Save, context: str, *, accepted: bool) -> Iterator[str]:
    saved, outcome = f"saved{op.slot}", "> 0" if accepted else "== 0"
    if op.file:
        yield f"CHECK({_file_call('save_file', context, op.seq, f'prompt, {len(PROMPT)}')} {outcome});"
        yield f'{saved} = read_file("state.bin");'
    else:
        yield f"{saved} = allocate({_state_call('get_size', context, op.seq, op)});"
        yield f"{saved}.size = {_state_call('get_data', context, op.seq, op, f'{saved}.data', f'{saved}.size')};"
        yield f"CHECK({saved}.size {outcome});"


def _load(op: Load, save: Save, context: str, *, accepted: bool) -> Iterator[str]:
    saved = "damaged" if op.damages else f"saved{op.slot}"
    if op.damages:
        yield f"damaged = damage(saved{op.slot}, {op.pad - op.cut});"
    if op.flip is not None:
        size = f"(damaged.size - {op.pad})" if op.pad else "damaged.size"
        index = f"{op.flip} % {size}" if op.flip >= 0 else f"{size} - 1 - {-1 - op.flip} % {size}"
        yield f"if ({size}) damaged.data[{index}] ^= 1;"
    if save.file:
        yield f'write_file("state.bin", {saved});'
        call = _file_call("load_file", context, op.seq, f"prompt, {len(PROMPT)}, &n_prompt")
    else:
        call = _state_call("set_data", context, op.seq, save, f"{saved}.data", f"{saved}.size")
    yield f"CHECK({call} {'>' if accepted else '=='} 0);"


def _state_call(verb: str, context: str, seq: int | None, save: Save, *arguments: str) -> str:
    flags = {"LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY": save.partial, "LLAMA_STATE_SEQ_FLAGS_ON_DEVICE": save.device}
    name, which = state_call(verb, seq, " | ".join(flag for flag, is_set in flags.items() if is_set))
    return f"{name}({_listed([context, *arguments, *which])})"


def _file_call(verb: str, context: str, seq: int | None, tokens: str) -> str:
    name, which = state_call(verb, seq)
    arguments = [context, '"state.bin"', *which, tokens]
    return f"{name}({_listed(arguments)})"


def _batch(history: History, op: Decode) -> Iterator[str]:
    batch = batch_of(history, op)
    assert batch.seqs is not None
    assert batch.positions is not None
    rows = enumerate(zip(batch.seqs, batch.positions, batch.tokens, strict=True))
    for (seqs, _), group in itertools.groupby(rows, lambda row: (row[1][0], (row[1][1] or 0) - row[0])):
        run = [row for _, row in group]
        members = _listed([seqs] if isinstance(seqs, int) else seqs)
        line = f"ADD(/*seq*/({members}), /*pos*/{run[0][1]}, /*tokens*/({_listed([row[2] for row in run])}));"
        yield from textwrap.wrap(line, 112, subsequent_indent="    ")
    for i, patch in enumerate(batch.patches or ()):
        assert patch is not None
        yield f"place({i}, /*row*/{patch.row}, /*column*/{patch.column});"
    if not all(batch.logits or ()):
        wanted = " || ".join(f"i == {i}" for i, want in enumerate(batch.logits or ()) if want) or "false"
        yield f"for (int i = 0; i < n_rows; i++) wanted[i] = {wanted};"


def _listed(items: Sequence[object]) -> str:
    return ", ".join(map(str, items))
