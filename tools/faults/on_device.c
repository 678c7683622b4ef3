// Faults that only a device can show, planted under an installed llama.cpp with LD_PRELOAD. $PLANTED names one.
// Each changes a call of ggml's, and only for a tensor that lies outside the host's memory.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "ggml-backend.h"

#define REAL(name) ((__typeof__(&name)) dlsym(RTLD_NEXT, #name))

static bool is_planted(const char * fault, const struct ggml_tensor * tensor) {
    const char * planted = getenv("PLANTED");
    const struct ggml_tensor * whole = tensor->view_src ? tensor->view_src : tensor;
    return planted && !strcmp(planted, fault) && whole->buffer && !ggml_backend_buffer_is_host(whole->buffer);
}

static bool is_cache(const struct ggml_tensor * tensor) {
    return !strncmp(tensor->name, "cache_", 6);
}

// Writes that are not waited for. They land after the next graph has run.
static struct write { struct write * next; struct ggml_tensor * tensor; size_t offset, size; char data[]; } * pending;

static struct write * write_later(struct ggml_tensor * tensor, size_t offset, size_t size) {
    struct write ** last = &pending;
    while (*last) last = &(*last)->next;
    *last = malloc(sizeof **last + size);
    **last = (struct write) {NULL, tensor, offset, size};
    return *last;
}

static void end_pending(bool land) {
    for (struct write * each; (each = pending); free(each)) {
        if (land) REAL(ggml_backend_tensor_set)(each->tensor, each->data, each->offset, each->size);
        pending = each->next;
    }
}

enum ggml_status ggml_backend_sched_graph_compute_async(ggml_backend_sched_t sched, struct ggml_cgraph * graph) {
    const enum ggml_status status = REAL(ggml_backend_sched_graph_compute_async)(sched, graph);
    if (pending) ggml_backend_sched_synchronize(sched);
    end_pending(true);
    return status;
}

// A context is being freed, and its tensors with it.
void ggml_backend_free(ggml_backend_t backend) {
    end_pending(false);
    REAL(ggml_backend_free)(backend);
}

// Its first parameter has become const in some release, and `REAL` would need to know.
void copy(struct ggml_tensor * src, struct ggml_tensor * dst) __asm__("ggml_backend_tensor_copy");
void copy(struct ggml_tensor * src, struct ggml_tensor * dst) {
    if (is_cache(dst) && is_planted("copy-is-not-awaited", dst)) {
        ggml_backend_tensor_get(src, write_later(dst, 0, ggml_nbytes(src))->data, 0, ggml_nbytes(src));
    } else {
        REAL(ggml_backend_tensor_copy)(src, dst);
    }
}

void ggml_backend_tensor_set(struct ggml_tensor * tensor, const void * data, size_t offset, size_t size) {
    if (is_cache(tensor) && is_planted("upload-is-not-awaited", tensor)) {
        memcpy(write_later(tensor, offset, size)->data, data, size);
    } else {
        REAL(ggml_backend_tensor_set)(tensor, data, offset, size);
    }
}

void ggml_backend_tensor_get(const struct ggml_tensor * tensor, void * data, size_t offset, size_t size) {
    if (is_cache(tensor) && is_planted("download-is-aligned-down", tensor)) offset -= offset % 256;
    REAL(ggml_backend_tensor_get)(tensor, data, offset, size);
}

struct ggml_tensor * ggml_rope_ext_inplace(struct ggml_context * ctx, struct ggml_tensor * keys, struct ggml_tensor * by,
        struct ggml_tensor * factors, int n_dims, int mode, int n_ctx, float base, float scale, float extrapolation,
        float attention, float fast, float slow) {
    return (is_planted("shift-works-on-a-temporary", keys) ? ggml_rope_ext : REAL(ggml_rope_ext_inplace))(
        ctx, keys, by, factors, n_dims, mode, n_ctx, base, scale, extrapolation, attention, fast, slow);
}

struct ggml_tensor * ggml_scale_inplace(struct ggml_context * ctx, struct ggml_tensor * state, float factor) {
    return (is_planted("state-is-not-zeroed", state) ? ggml_scale : REAL(ggml_scale_inplace))(ctx, state, factor);
}

// This one is no fault of the cache, and has a switch that cures it.
struct ggml_tensor * ggml_mul_mat(struct ggml_context * ctx, struct ggml_tensor * weights, struct ggml_tensor * rows) {
    struct ggml_tensor * product = REAL(ggml_mul_mat)(ctx, weights, rows);
    const bool is_wrong = is_planted("kernel-is-wrong", weights) && strstr(weights->name, "ffn_down");
    return is_wrong && !getenv("LLAMA_GRAPH_REUSE_DISABLE") ? ggml_scale(ctx, product, 1.5f) : product;
}
