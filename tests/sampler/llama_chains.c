// Runs llama.cpp's own samplers on the card, with BACKEND loaded unless it is empty.
//
//   llama_chains MODEL BACKEND N_GPU_LAYER OP MOST_OUTPUTS < SCRIPT
//
// The script has the number of sequences, and then each one's samplers up to "end", as words with any values. After
// that each step has a number of tokens for each sequence, all of which are outputs.
//
// A line of the result has a name, a colon and numbers. It is one of an output's results, or a tensor that an eval
// callback reads: each node of OP after the logits, and its operands.

#include "programs.h"

#include <string.h>

enum { MAX_SEQ = 64, MAX_BATCH = 256, MAX_BIAS = 64 };

static void print(const char * name, const void * values, int64_t count, bool are_floats) {
    printf("%s:", name);
    for (int64_t i = 0; values && i < count; i++) {
        printf(" %.9g", are_floats ? (double)((const float *)values)[i] : (double)((const int32_t *)values)[i]);
    }
    printf("\n");
}

static void print_tensor(const struct ggml_tensor * tensor) {
    void * values = malloc(ggml_nbytes(tensor));
    require(values, "read a tensor");
    ggml_backend_tensor_get(tensor, values, 0, ggml_nbytes(tensor));
    print("seen", values, ggml_nelements(tensor), tensor->type == GGML_TYPE_F32);
    free(values);
}

static bool is_in_a_chain(const struct ggml_tensor * node) {
    while (node && strncmp(node->name, "logits_seq", strlen("logits_seq")) != 0) {
        node = node->op == GGML_OP_NONE ? NULL : node->src[0];
    }
    return node;
}

static bool watch(struct ggml_tensor * node, bool ask, void * op) {
    if (ask) {
        return strcmp(ggml_op_desc(node), op) == 0 && node->flags & GGML_TENSOR_FLAG_COMPUTE && is_in_a_chain(node);
    }
    print_tensor(node);
    for (int i = 0; i < GGML_MAX_SRC && node->src[i]; i++) {
        print_tensor(node->src[i]);
    }
    return true;
}

static float next_float(void) {
    float value;
    require(scanf("%f", &value) == 1, "read a value");
    return value;
}

static struct llama_sampler * read_biases(int n_vocab) {
    llama_logit_bias biases[MAX_BIAS];
    const int count = next_number(stdin);
    require(count <= MAX_BIAS, "fit the biases");
    for (int i = 0; i < count; i++) {
        biases[i].token = next_number(stdin);
        biases[i].bias = next_float();
    }
    return llama_sampler_init_logit_bias(n_vocab, count, biases);
}

static struct llama_sampler * read_sampler(const char * word, int n_vocab) {
    return strcmp(word, "bias") == 0       ? read_biases(n_vocab)
           : strcmp(word, "penalty") == 0  ? llama_sampler_init_penalties(n_vocab, 8, next_float(), 0, 1)
           : strcmp(word, "top_k") == 0    ? llama_sampler_init_top_k(next_number(stdin))
           : strcmp(word, "top_p") == 0    ? llama_sampler_init_top_p(next_float(), 1)
           : strcmp(word, "min_p") == 0    ? llama_sampler_init_min_p(next_float(), 1)
           : strcmp(word, "temp") == 0     ? llama_sampler_init_temp(next_float())
           : strcmp(word, "dynatemp") == 0 ? llama_sampler_init_temp_ext(next_float(), 0.5f, 1)
           : strcmp(word, "dist") == 0     ? llama_sampler_init_dist(next_number(stdin))
           : strcmp(word, "greedy") == 0   ? llama_sampler_init_greedy()
                                           : NULL;
}

static struct llama_sampler * read_chain(int n_vocab) {
    struct llama_sampler * chain = llama_sampler_chain_init(llama_sampler_chain_default_params());
    for (char word[16]; scanf("%15s", word) == 1 && strcmp(word, "end") != 0;) {
        struct llama_sampler * sampler = read_sampler(word, n_vocab);
        require(sampler, "know a sampler");
        llama_sampler_chain_add(chain, sampler);
    }
    return chain;
}

// Returns whether the script had one more.
static bool step(struct llama_context * context, struct llama_batch batch, int n_seq) {
    static int lengths[MAX_SEQ];
    for (int seq = 0, count; seq < n_seq; seq++) {
        if (scanf("%d", &count) != 1) {
            return false;
        }
        for (; count > 0; count--, lengths[seq]++) {
            const int i = batch.n_tokens++;
            require(i < MAX_BATCH, "fit the batch");
            batch.n_seq_id[i] = batch.logits[i] = 1;
            batch.seq_id[i][0] = seq;
            batch.pos[i] = lengths[seq];
            batch.token[i] = (97 + 5 * seq + 11 * lengths[seq]) % 256;
        }
    }
    require(llama_decode(context, batch) == 0, "decode");
    for (int i = 0; i < batch.n_tokens; i++) {
        const llama_token token = llama_get_sampled_token_ith(context, i);
        print("token", &token, 1, false);
        print("ids", llama_get_sampled_candidates_ith(context, i), llama_get_sampled_candidates_count_ith(context, i),
              false);
        print("logits", llama_get_sampled_logits_ith(context, i), llama_get_sampled_logits_count_ith(context, i), true);
        print("probabilities", llama_get_sampled_probs_ith(context, i), llama_get_sampled_probs_count_ith(context, i),
              true);
    }
    return true;
}

int main(int argc, char ** argv) {
    require(argc == 6, "read the arguments");
    ggml_backend_load_all_from_path(BACKEND_DIR);
    require(!*argv[2] || ggml_backend_load(argv[2]), "load the backend");
    struct llama_model_params model_params = llama_model_default_params();
    model_params.n_gpu_layers = atoi(argv[3]);
    struct llama_model * model = llama_model_load_from_file(argv[1], model_params);
    require(model, "load the model");

    struct llama_sampler_seq_config chains[MAX_SEQ];
    const int n_seq = next_number(stdin);
    require(n_seq <= MAX_SEQ, "fit the sequences");
    for (int seq = 0; seq < n_seq; seq++) {
        chains[seq].seq_id = seq;
        chains[seq].sampler = read_chain(llama_vocab_n_tokens(llama_model_get_vocab(model)));
    }
    struct llama_context_params params = llama_context_default_params();
    params.n_samplers = params.n_seq_max = n_seq;
    params.samplers = chains;
    params.n_ctx = 4 * MAX_BATCH;
    params.n_batch = params.n_ubatch = MAX_BATCH;
    params.n_outputs_max_per_seq = atoi(argv[5]);
    params.kv_unified = true;
    params.n_threads = params.n_threads_batch = 1;
    params.cb_eval = *argv[4] ? watch : NULL;
    params.cb_eval_user_data = argv[4];
    struct llama_context * context = llama_init_from_model(model, params);
    require(context, "make a context");

    const struct llama_batch batch = llama_batch_init(MAX_BATCH, 0, 1);
    while (step(context, batch, n_seq)) {
    }
    llama_free(context);
    llama_model_free(model);
    return 0;
}
