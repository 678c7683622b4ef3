"""Operations as C statements, making the same calls as the session, and the C functions that those use."""

import itertools
import textwrap
from collections.abc import Iterator, Sequence

from kvcheck.cases.decode import Decode
from kvcheck.cases.operation import Operation
from kvcheck.cases.ops import Clear, Load, Save, SeqAdd, SeqCp, SeqDiv, SeqKeep, SeqRm
from kvcheck.oracle.history import History
from kvcheck.targets.driver import batch_of
from kvcheck.targets.llama_cpp.session import c_range

DEFINITIONS = {
    "CHECK": """
#define CHECK(x) do { if (!(x)) { printf("FAULT: line %d: expected %s\\n", __LINE__, #x); return 1; } } while (0)
""",
    "ADD": """
static struct llama_batch batch;

// Append tokens to the batch, at consecutive positions, for one sequence or several.
#define LIST(...) (int32_t[]){__VA_ARGS__}, sizeof((int32_t[]){__VA_ARGS__}) / sizeof(int32_t)
#define ADD(seqs, pos, tokens) add(LIST seqs, pos, LIST tokens)
static void add(const int32_t * seqs, int n_seqs, llama_pos pos, const int32_t * tokens, int n_tokens) {
    for (int j = 0; j < n_tokens; j++) {
        const int i = batch.n_tokens++;
        batch.token[i] = tokens[j];
        batch.pos[i] = pos + j;
        batch.logits[i] = true;
        batch.n_seq_id[i] = n_seqs;
        for (int s = 0; s < n_seqs; s++) batch.seq_id[i][s] = seqs[s];
    }
}

static int decode(struct llama_context * ctx) {
    const int status = llama_decode(ctx, batch);
    batch.n_tokens = 0;
    return status;
}
""",
    "distance": """
// Relative L2 distance.
static double distance(const char * what, const float * got, const float * wanted, int n) {
    double error = 0, norm = 0;
    for (int i = 0; i < n; i++) {
        error += pow(got[i] - wanted[i], 2);
        norm += pow(wanted[i], 2);
    }
    printf("distance from %s: %.2g\\n", what, sqrt(error / norm));
    return sqrt(error / norm);
}
""",
}
"""Each goes into a program only if its name is called there."""


def statements(history: History, op: Operation, accepted: bool, context: str = "ctx") -> Iterator[str]:
    """Where a call can refuse, the program checks that it does so exactly if `accepted` is false."""
    memory = "mem" if context == "ctx" else f"llama_get_memory({context})"

    def call(name: str, *arguments: int | None) -> str:
        return f"llama_memory_{name}({memory}, {_listed(c_range(*arguments))})"

    match op:
        case Decode():
            yield from _batch(history, op)
            yield f"CHECK(decode({context}) {'==' if accepted else '!='} 0);"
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
        case Clear():
            yield f"llama_memory_clear({memory}, false);"
        case Save(seq, slot):
            state, which = ("llama_state", "") if seq is None else ("llama_state_seq", f", {seq}")
            name = f"saved{slot}"
            yield f"{name}_size = {state}_get_size({context}{which});"
            yield f"{name} = realloc({name}, {name}_size);"
            yield f"{name}_size = {state}_get_data({context}, {name}, {name}_size{which});"
            yield f"CHECK({name}_size {'>' if accepted else '=='} 0);"
        case Load(seq, slot, cut):
            state, which = ("llama_state", "") if seq is None else ("llama_state_seq", f", {seq}")
            size = f"saved{slot}_size" + (f" > {cut} ? saved{slot}_size - {cut} : 0" if cut else "")
            yield f"CHECK({state}_set_data({context}, saved{slot}, {size}{which}) {'>' if accepted else '=='} 0);"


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
    if op.logits != "all":
        wanted = " || ".join(f"i == {i}" for i, want in enumerate(batch.logits or ()) if want) or "false"
        yield f"for (int i = 0; i < batch.n_tokens; i++) batch.logits[i] = {wanted};"


def _listed(numbers: Sequence[int]) -> str:
    return ", ".join(map(str, numbers))
