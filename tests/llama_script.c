// Plays a script on a host's libllama twice: as stock, and then with the backend loaded.
//
//   llama_script MODEL BACKEND [NAME=VALUE...] < SCRIPT > RECORDS
//
// The script has lines of numbers, each after a word:
//
//   decode N (SEQ POS TOKEN)...   records the logits of all N tokens
//   save SEQ                      records the sequence's state
//   copy FROM TO                  makes one sequence continue another
//   move FROM TO                  the same through a saved state, as a server restores a slot
//   forget SEQ POS                drops the sequence's tokens from POS on
//
// A record is a 64-bit length and that many bytes.

#include "programs.h"

#include <dlfcn.h>
#include <string.h>

enum { MAX_BATCH = 1024 };

static char script[1 << 20];
static char ** options;

static const char * option(const char * name) {
    const size_t length = strlen(name);
    for (char ** each = options; *each; each++) {
        if (strncmp(*each, name, length) == 0 && (*each)[length] == '=') {
            return *each + length + 1;
        }
    }
    return NULL;
}

static int number_option(const char * name, int fallback) { return option(name) ? atoi(option(name)) : fallback; }

static void record(const void * data, uint64_t size) {
    require(fwrite(&size, sizeof size, 1, stdout) && fwrite(data, size, 1, stdout), "write a record");
}

static void print_operand(const struct ggml_tensor * node, const struct ggml_tensor * operand) {
    float * values = malloc(ggml_nbytes(operand));
    require(values, "read an operand");
    ggml_backend_tensor_get(operand, values, 0, ggml_nbytes(operand));
    double squares = 0;
    for (int64_t i = 0; i < ggml_nelements(operand); i++) {
        squares += (double)values[i] * values[i];
    }
    fprintf(stderr, "\nthe node %s reads %.9g\n", node->name, squares);
    free(values);
}

// The scheduler ends a graph after each node of these ops, which have commas between them. It prints the sum of squares
// of each plain operand.
static bool wants_op(struct ggml_tensor * node, bool ask, void * ops) {
    for (int i = 0; !ask && i < GGML_MAX_SRC; i++) {
        const struct ggml_tensor * operand = node->src[i];
        if (operand && operand->type == GGML_TYPE_F32 && operand->op != GGML_OP_NONE && ggml_is_contiguous(operand) &&
            ggml_nelements(operand) > 0) {
            print_operand(node, operand);
        }
    }
    char list[256], own[64];
    snprintf(list, sizeof list, ",%s,", (const char *)ops);
    snprintf(own, sizeof own, ",%s,", ggml_op_desc(node));
    return !ask || strstr(list, own);
}

static struct llama_context * new_context(struct llama_model * model) {
    struct llama_context_params params = llama_context_default_params();
    params.n_seq_max = number_option("n_seq", 1);
    params.n_ctx = number_option("n_ctx_seq", MAX_BATCH) * params.n_seq_max;
    params.n_batch = MAX_BATCH;
    params.n_ubatch = number_option("n_ubatch", 256);
    params.kv_unified = number_option("kv_unified", false);
    params.n_threads = params.n_threads_batch = 2;
    params.op_offload = number_option("op_offload", true);
    params.offload_kqv = number_option("offload_caches", true);
    if (number_option("flash_attention", false)) {
        params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
    } else if (!number_option("usual_attention", false)) {
        params.type_k = params.type_v = GGML_TYPE_F32;
        params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    }
    if (option("cut_after")) {
        params.cb_eval = wants_op;
        params.cb_eval_user_data = (void *)option("cut_after");
    }
#ifdef HAS_ROLLBACK
    params.n_rs_seq = number_option("n_rollback", 0);
#endif
#ifdef HAS_EXPERT_CACHE
    params.moe_cache_size = (size_t)number_option("cache_mib", 0) << 20;
    params.moe_cache_cpu_share = number_option("cache_cpu_percent", 0) / 100.0f;
#endif
    struct llama_context * context = llama_init_from_model(model, params);
    require(context, "make a context");
    return context;
}

static void decode(struct llama_context * context, FILE * input) {
    struct llama_batch batch = llama_batch_init(MAX_BATCH, 0, 1);
    batch.n_tokens = next_number(input);
    require(batch.n_tokens <= MAX_BATCH, "fit the batch");
    for (int i = 0; i < batch.n_tokens; i++) {
        batch.n_seq_id[i] = 1;
        batch.seq_id[i][0] = next_number(input);
        batch.pos[i] = next_number(input);
        batch.token[i] = next_number(input);
        batch.logits[i] = true;
    }
    require(llama_decode(context, batch) == 0, "decode");
    const size_t n_vocab = llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(context)));
    record(llama_get_logits(context), batch.n_tokens * n_vocab * sizeof(float));
    llama_batch_free(batch);
}

// With a `target` that is not negative, that sequence gets the state. Otherwise it is recorded.
static void save(struct llama_context * context, llama_seq_id seq, llama_seq_id target) {
    const size_t size = llama_state_seq_get_size(context, seq);
    uint8_t * state = malloc(size);
    require(state && llama_state_seq_get_data(context, state, size, seq) == size, "save a state");
    if (target < 0) {
        record(state, size);
    } else {
        require(llama_state_seq_set_data(context, state, size, target) == size, "restore a state");
    }
    free(state);
}

static void play(struct llama_model * model, struct llama_adapter_lora * lora) {
    struct llama_context * context = new_context(model);
    if (lora) {
        apply_lora(context, lora);
    }
    FILE * input = fmemopen(script, strlen(script), "r");
    for (char word[8]; fscanf(input, "%7s", word) == 1;) {
        if (strcmp(word, "decode") == 0) {
            decode(context, input);
            continue;
        }
        const llama_seq_id seq = next_number(input);
        if (strcmp(word, "save") == 0) {
            save(context, seq, -1);
        } else if (strcmp(word, "move") == 0) {
            save(context, seq, next_number(input));
        } else if (strcmp(word, "copy") == 0) {
            llama_memory_seq_cp(llama_get_memory(context), seq, next_number(input), -1, -1);
        } else {
            require(strcmp(word, "forget") == 0, "understand the script");
            require(llama_memory_seq_rm(llama_get_memory(context), seq, next_number(input), -1), "forget tokens");
        }
    }
    fclose(input);
    llama_free(context);
}

int main(int argc, char ** argv) {
    require(argc >= 3 && fread(script, 1, sizeof script - 1, stdin) > 0 && feof(stdin),
            "read the arguments and the script");
    options = argv + 3;
    ggml_backend_load_all_from_path(BACKEND_DIR);
    ggml_backend_reg_t blas = ggml_backend_reg_by_name("BLAS");
    if (blas && !number_option("blas", false)) {
        ggml_backend_unload(blas);
    }
    if (option("n_posed_card")) { // of the emulated library, as devices beside the CPU
        void * pose = dlsym(dlopen(argv[2], RTLD_NOW), "ggml_ssd_pose_cards");
        require(pose, "pose as a card");
        ((void (*)(int))pose)(number_option("n_posed_card", 0));
    }
    struct llama_model_params params = llama_model_default_params();
    params.n_gpu_layers = number_option("n_gpu_layer", 0);
    params.use_extra_bufts = number_option("repack", true);
    const struct llama_model_tensor_buft_override on_cpu[] = {{"_exps", ggml_backend_cpu_buffer_type()}, {NULL, NULL}};
    if (number_option("cpu_experts", false)) {
        params.tensor_buft_overrides = on_cpu;
    }
    struct llama_model * model = llama_model_load_from_file(argv[1], params);
    require(model, "load the model");
    struct llama_adapter_lora * lora = option("lora") ? llama_adapter_lora_init(model, option("lora")) : NULL;
    require(lora || !option("lora"), "load the LoRA");

    play(model, lora);
    require(ggml_backend_load(argv[2]), "load the backend");
    play(model, lora);
    llama_model_free(model);
    return 0;
}
