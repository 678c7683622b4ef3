"""The C functions that a reproducer's statements use. They compile as C and as C++."""

import re

from kvcheck.ext.llama_cpp import EMBEDDING_IN_C

_DEFINITIONS = {
    "CHECK": r"""
#define CHECK(x) do { if (!(x)) { printf("FAULT: line %d: expected %s\n", __LINE__, #x); return 1; } } while (0)
""",
    "ADD": """
// The next batch.
static int n_rows;
static llama_token token[MOST_ROWS];
static llama_pos pos[MOST_ROWS];
static int32_t n_seqs[MOST_ROWS];
static llama_seq_id seqs[MOST_ROWS][MOST_SEQS];
static int8_t wanted[MOST_ROWS];

// Append tokens to it, at consecutive positions, for one sequence or several.
#define LIST(...) {__VA_ARGS__}
#define ADD(seq_list, start, token_list) do { \\
    const int32_t s[] = LIST seq_list, t[] = LIST token_list; \\
    for (size_t j = 0; j < sizeof t / sizeof *t; j++, n_rows++) { \\
        token[n_rows] = t[j]; \\
        pos[n_rows] = (llama_pos) (start + j); \\
        n_seqs[n_rows] = sizeof s / sizeof *s; \\
        memcpy(seqs[n_rows], s, sizeof s); \\
        wanted[n_rows] = true; \\
    } \\
} while (0)
""",
    "process": """
static int process(struct llama_context * ctx) {
    struct llama_batch_ext * batch = llama_batch_ext_init(ctx);
    bool valid = true;
    for (int i = 0; i < n_rows && valid; i++) {
        valid = llama_batch_ext_add_token(batch, seqs[i][0], token[i]) == i;
        for (int s = 1; s < n_seqs[i]; s++) valid &= llama_batch_ext_add_seq(batch, i, seqs[i][s]);
        llama_batch_ext_set_pos(batch, i, &pos[i]);
        llama_batch_ext_set_output_logits(batch, i, wanted[i]);
    }
    const int status = valid ? llama_process(ctx, LLAMA_PROCESS_TYPE_DECODE, batch) : -1;
    llama_batch_ext_free(batch);
    n_rows = 0;
    return status;
}
""",
    "decode": """
#pragma GCC diagnostic ignored "-Wdeprecated-declarations" // no newer call fills in positions
static int decode(struct llama_context * ctx, llama_pos * positions) {
    static llama_seq_id * ids[MOST_ROWS];
    for (int i = 0; i < n_rows; i++) ids[i] = seqs[i];
    const struct llama_batch batch = {n_rows, token, NULL, positions, n_seqs, ids, wanted};
    n_rows = 0;
    return llama_decode(ctx, batch);
}
""",
    "place": """
// Make a row of the batch a patch of an image. Its positions are t, y, x and z.
static llama_pos axes[MOST_ROWS][4];
static void place(int i, int row, int column) {
    const llama_pos own[] = {pos[i], pos[i] + row, pos[i] + column, 0};
    memcpy(axes[i], own, sizeof own);
}
""",
    "embed": f"""
// In place of a vision tower: each patch's embedding follows from its token id.
static float * embed(const struct llama_model * model, int width) {{
    float * rows = (float *) calloc((size_t) n_rows * width, sizeof(float));
    for (int row = 0; row < n_rows; row++) {{
        const int64_t id = token[row];
        for (int i = 0; i < llama_model_n_embd(model); i++) rows[row * width + i] = {EMBEDDING_IN_C};
    }}
    return rows;
}}
""",
    "process_image": """
static int process_image(struct llama_context * ctx) {
    const int width = llama_model_n_embd_inp(llama_get_model(ctx));
    float * rows = embed(llama_get_model(ctx), width);
    struct llama_batch_ext * batch = llama_batch_ext_init(ctx);
    bool valid = true;
    for (int i = 0; i < n_rows && valid; i++) {
        const struct llama_embd row = {rows + i * width, 1, (size_t) width};
        valid = llama_batch_ext_add_embd(batch, seqs[i][0], row) == i;
        for (int s = 1; s < n_seqs[i]; s++) valid &= llama_batch_ext_add_seq(batch, i, seqs[i][s]);
        llama_batch_ext_set_pos(batch, i, axes[i]);
        llama_batch_ext_set_output_logits(batch, i, wanted[i]);
    }
    const int status = valid ? llama_process(ctx, LLAMA_PROCESS_TYPE_DECODE, batch) : -1;
    llama_batch_ext_free(batch);
    free(rows);
    n_rows = 0;
    return status;
}
""",
    "decode_image": """
static int decode_image(struct llama_context * ctx) {
    static llama_seq_id * ids[MOST_ROWS];
    static llama_pos by_axis[4 * MOST_ROWS];
    for (int i = 0; i < n_rows; i++) ids[i] = seqs[i];
    for (int i = 0; i < 4 * n_rows; i++) by_axis[i] = axes[i % n_rows][i / n_rows];
    float * rows = embed(llama_get_model(ctx), llama_model_n_embd_inp(llama_get_model(ctx)));
    const struct llama_batch batch = {n_rows, NULL, rows, by_axis, n_seqs, ids, wanted};
    const int status = llama_decode(ctx, batch);
    free(rows);
    n_rows = 0;
    return status;
}
""",
    "abort_and_resume": """
static bool should_abort(void * n_left) { return (*(int *) n_left)-- <= 0; }

// Abort the batch. Then ask how far each sequence got, and send the rest.
static int abort_and_resume(struct llama_context * ctx, int after) {
    const int n_all = n_rows;
    llama_set_abort_callback(ctx, should_abort, &after);
    const int status = SEND;
    llama_set_abort_callback(ctx, NULL, NULL);
    for (int i = 0; i < n_all && status == 2; i++) {
        if (pos[i] <= llama_memory_seq_pos_max(llama_get_memory(ctx), seqs[i][0])) continue;
        token[n_rows] = token[i];
        pos[n_rows] = pos[i];
        seqs[n_rows++][0] = seqs[i][0];
    }
    return status != 2 ? status : n_rows ? SEND : 0;
}
""",
    "allocate": """
struct bytes { uint8_t * data; size_t size; };

static struct bytes allocate(size_t size) {
    const struct bytes zeros = {(uint8_t *) calloc(size + 1, 1), size};
    return zeros;
}
""",
    "damage": """
// A copy, longer or shorter by so many bytes.
static struct bytes damage(struct bytes saved, long change) {
    const struct bytes copy = allocate((long) saved.size + change > 0 ? saved.size + change : 0);
    memcpy(copy.data, saved.data, change < 0 ? copy.size : saved.size);
    return copy;
}
""",
    "read_file": """
static llama_token prompt[] = {1, 2, 3};

static struct bytes read_file(const char * path) {
    FILE * file = fopen(path, "rb");
    fseek(file, 0, SEEK_END);
    struct bytes saved = allocate(ftell(file));
    rewind(file);
    saved.size = fread(saved.data, 1, saved.size, file);
    fclose(file);
    return saved;
}
""",
    "write_file": """
static size_t n_prompt;

static void write_file(const char * path, struct bytes saved) {
    FILE * file = fopen(path, "wb");
    fwrite(saved.data, 1, saved.size, file);
    fclose(file);
}
""",
    "add_rpc_servers": """
// Their devices get the names RPC0 and RPC1.
static void add_rpc_servers(char * addresses) {
    ggml_backend_reg_t (*add)(const char *);
    *(void **) &add = ggml_backend_reg_get_proc_address(ggml_backend_reg_by_name("RPC"), "ggml_backend_rpc_add_server");
    for (char * each = strtok(addresses, ","); each; each = strtok(NULL, ",")) ggml_backend_register(add(each));
}
""",
    "distance": r"""
// Relative L2 distance.
static double distance(const char * what, const float * got, const float * right, int n) {
    double error = 0, norm = 0;
    for (int i = 0; i < n; i++) {
        error += pow(got[i] - right[i], 2);
        norm += pow(right[i], 2);
    }
    printf("distance from %s: %.2g\n", what, sqrt(error / norm));
    return sqrt(error / norm);
}
""",
}
"""Each comes after those that it calls."""


def definitions(body: str, **words: object) -> str:
    """Those that `body` calls, directly or not. Each of the `words` takes the place of its name in capitals."""
    needed = ""
    for name, text in reversed(_DEFINITIONS.items()):
        if re.search(rf"\b{name}\(", body + needed):
            needed = re.sub("|".join(words).upper(), lambda found: str(words[found[0].lower()]), text) + needed
    return needed
