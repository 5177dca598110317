// For llama_session.c. The host's scheduler adds two inputs on the first card. The first input's copy there is then
// written as the scheduler would write it, and reached in one of the ways that the host's API has.

#pragma once

#include "programs.h"

#include <pthread.h>
#include <string.h>

enum { MOST_PROBE_LENGTH = 1 << 20 };

struct probe {
    struct ggml_tensor * copy;
    float * seen;
};

static void fill(struct ggml_tensor * tensor, float value) {
    static float values[MOST_PROBE_LENGTH];
    for (int i = 0; i < tensor->ne[0]; ++i) {
        values[i] = value;
    }
    ggml_backend_tensor_set(tensor, values, 0, ggml_nbytes(tensor));
}

static void * read_copy(void * own) {
    struct probe * probe = own;
    ggml_backend_tensor_get(probe->copy, probe->seen, 0, ggml_nbytes(probe->copy));
    return NULL;
}

static bool read_when_asked(struct ggml_tensor * node, bool is_asked, void * probe) {
    if (is_asked && node->op == GGML_OP_ADD) {
        read_copy(probe);
    }
    return true;
}

// Prints what is seen. The inputs are 1 and 10 at first, and the first is 2 from then on.
static void probe_inputs(const char * way, int length) {
#define IS(name) (strcmp(way, name) == 0)
    ggml_backend_t card = ggml_backend_init_by_name("CUDA0", NULL), second = ggml_backend_init_by_name("CUDA0", NULL);
    ggml_backend_t backends[] = {card, ggml_backend_init_by_name("CPU", NULL)};
    struct ggml_context * context = ggml_init((struct ggml_init_params){1 << 20, NULL, true});
    struct ggml_tensor * apart = ggml_new_tensor_1d(context, GGML_TYPE_F32, length);
    ggml_backend_buffer_t other_buffer = ggml_backend_alloc_ctx_tensors(context, card);
    struct ggml_tensor *a = ggml_dup_tensor(context, apart), *b = ggml_dup_tensor(context, apart);
    struct ggml_tensor * sum = ggml_cpy(context, ggml_add(context, a, b), apart);
    ggml_set_input(a);
    ggml_set_input(b);
    struct ggml_cgraph * graph = ggml_new_graph(context);
    ggml_build_forward_expand(graph, sum);

    ggml_backend_sched_t scheduler = ggml_backend_sched_new(backends, NULL, 2, 64, false, false);
    ggml_backend_sched_set_tensor_backend(scheduler, sum->src[0], card);
    require(ggml_backend_sched_alloc_graph(scheduler, graph), "allocate the graph");
    static float seen[MOST_PROBE_LENGTH];
    struct probe probe = {sum->src[0]->src[0], seen};
    fill(a, 1);
    fill(b, 10);
    ggml_backend_sched_graph_compute(scheduler, graph);
    fill(a, 2);

    if (IS("graph") || IS("callback")) {
        ggml_backend_sched_set_eval_callback(scheduler, IS("callback") ? read_when_asked : NULL, &probe);
        ggml_backend_sched_graph_compute(scheduler, graph);
    } else if (IS("two-graphs")) { // the second's inputs must wait for the first
        ggml_backend_sched_graph_compute_async(scheduler, graph);
        fill(a, 3);
        ggml_backend_sched_graph_compute(scheduler, graph);
    } else {
        if (IS("busy")) { // its write is the last
            static const float sevens[] = {7, 7, 7, 7, 7};
            ggml_backend_tensor_set_async(card, apart, sevens, 0, sizeof sevens);
        }
        ggml_backend_tensor_copy(a, probe.copy);
    }

    if (IS("copy")) {
        ggml_backend_tensor_copy(probe.copy, apart);
    } else if (IS("busy")) {
        ggml_backend_synchronize(card);
    } else if (IS("other-backend")) {
        ggml_backend_graph_compute(second, graph);
    } else if (IS("async-read")) {
        ggml_backend_tensor_get_async(card, probe.copy, probe.seen, 0, ggml_nbytes(probe.copy));
        ggml_backend_synchronize(card);
    } else if (IS("thread")) {
        pthread_t thread;
        require(pthread_create(&thread, NULL, read_copy, &probe) == 0, "start a thread");
        pthread_join(thread, NULL);
    } else if (IS("write")) {
        ggml_backend_tensor_set(probe.copy, &(float){9}, sizeof(float), sizeof(float));
    } else if (IS("async-write")) {
        static const float nine = 9;
        ggml_backend_tensor_set_async(card, probe.copy, &nine, sizeof(float), sizeof(float));
        ggml_backend_synchronize(card);
    } else if (IS("rewrite")) {
        fill(probe.copy, 4);
    } else if (IS("memset")) {
        ggml_backend_tensor_memset(probe.copy, 0, 0, sizeof(float));
    } else if (IS("clear")) {
        ggml_backend_buffer_clear(probe.copy->buffer, 0);
    } else if (IS("free-backend")) {
        ggml_backend_free(card);
        card = NULL;
    } else if (IS("free-buffer")) { // the next buffer may have its memory
        const size_t bytes = ggml_backend_buffer_get_size(probe.copy->buffer);
        ggml_backend_sched_free(scheduler);
        scheduler = NULL;
        ggml_backend_buffer_t next = ggml_backend_alloc_buffer(card, bytes);
        ggml_backend_buffer_free(other_buffer);
        apart->buffer = other_buffer = next;
        apart->data = ggml_backend_buffer_get_base(next);
        fill(apart, 6);
    }

    if (IS("graph") || IS("two-graphs") || IS("copy") || IS("busy") || IS("other-backend") || IS("free-buffer")) {
        probe.copy = apart;
    }
    if (!IS("callback") && !IS("async-read") && !IS("thread")) {
        read_copy(&probe);
    }
    printf("[%g, %g, %g]", probe.seen[0], probe.seen[1], probe.seen[length - 1]);
#undef IS
    ggml_backend_sched_free(scheduler);
    ggml_backend_buffer_free(other_buffer);
    ggml_free(context);
    ggml_backend_free(card);
    ggml_backend_free(second);
    ggml_backend_free(backends[1]);
}
