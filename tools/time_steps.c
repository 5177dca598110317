// Times libllama's steps for tools/time-presets, as stock and with builds of the backend, on one copy of the weights.
//
//   time_steps MODEL [LIBRARY...]
//
// Side 0 is stock, and side i has the i-th library. It answers each command on stdin with a line of JSON:
//
//   device                                         the name of the GPU, or of the CPU if there is none
//   open SIDE N_CTX N_SEQ N_UBATCH ROUTED REBUILT  replaces the side's context; the first one loads the model
//   run SIDE FRESH N_STEP N_TOKEN...               the seconds of each step, which adds random tokens to each sequence;
//                                                  with FRESH, it starts from empty ones
//   save SIDE, restore SIDE                        carry a sequence from one context to others
//   stats SIDE                                     the library's counters

#include "programs.h"

#include <dlfcn.h>
#include <math.h>
#include <string.h>

enum { MAX_SIDES = 3, MAX_DEVICES = 32, MAX_FUNCTIONS = 64, BUFFER_TYPE_WORDS = 8, N_BATCH = 8192 };

// A library attaches by changing the functions that a device and its buffer type begin with. So each side has its own
// copy of them, which is in place while it obeys a command.
static struct side {
    void * of_device[MAX_DEVICES][MAX_FUNCTIONS];
    void * of_buffer_type[MAX_DEVICES][BUFFER_TYPE_WORDS];
    const char * (*stats)(void);
    struct llama_context * context;
} sides[MAX_SIDES];

static struct llama_model * model;
static uint8_t * saved;
static size_t saved_size;

static void copy_table(void ** own, void ** table, int count, bool to_table) {
    memcpy(to_table ? table : own, to_table ? own : table, count * sizeof *table);
}

static void copy_functions(struct side * side, bool to_devices) {
    for (size_t d = 0; d < ggml_backend_dev_count(); d++) {
        const ggml_backend_dev_t device = ggml_backend_dev_get(d);
        int count = 0; // a device's functions end at the pointer to its registry
        while (((void **)device)[count] != ggml_backend_dev_backend_reg(device)) {
            require(d < MAX_DEVICES && ++count <= MAX_FUNCTIONS, "find a device's functions");
        }
        copy_table(side->of_device[d], (void **)device, count, to_devices);
        copy_table(side->of_buffer_type[d], (void **)ggml_backend_dev_buffer_type(device), BUFFER_TYPE_WORDS,
                   to_devices);
    }
}

static void attach(struct side * side, const char * library) {
    copy_functions(&sides[0], true);
    require(ggml_backend_load(library), "attach a library");
    side->stats = (const char * (*)(void))dlsym(dlopen(library, RTLD_NOW | RTLD_NOLOAD), "ggml_ssd_stats");
    require(side->stats, "find a library's counters");
    copy_functions(side, false);
}

// The settings are llama-bench's, with -fa 1.
static void open_context(struct side * side, const char * path) {
    if (!model) {
        struct llama_model_params params = llama_model_default_params();
        params.n_gpu_layers = 999;
        require(model = llama_model_load_from_file(path, params), "load the model");
    }
    struct llama_context_params params = llama_context_default_params();
    params.n_ctx = next_number(stdin);
    params.n_seq_max = next_number(stdin);
    params.n_ubatch = next_number(stdin);
    params.n_batch = N_BATCH;
    params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
    params.swa_full = false;
    setenv("LLAMA_MOE_RANDOM_ROUTING", next_number(stdin) ? "1" : "0", true);
    setenv("LLAMA_GRAPH_REUSE_DISABLE", next_number(stdin) ? "1" : "0", true);
    llama_free(side->context);
    require(side->context = llama_init_from_model(model, params), "make a context");
}

static double step(struct llama_context * context, int n_token) {
    const int n_seq = llama_n_seq_max(context), n_vocab = llama_vocab_n_tokens(llama_model_get_vocab(model));
    struct llama_batch batch = llama_batch_init(n_seq * n_token, 0, 1);
    for (int seq = 0; seq < n_seq; seq++) {
        const llama_pos start = llama_memory_seq_pos_max(llama_get_memory(context), seq) + 1;
        for (int t = 0; t < n_token; t++) {
            const int i = batch.n_tokens++;
            batch.token[i] = rand() % n_vocab;
            batch.pos[i] = start + t;
            batch.n_seq_id[i] = 1;
            batch.seq_id[i][0] = seq;
            batch.logits[i] = t == n_token - 1;
        }
    }
    const int64_t begin = ggml_time_us();
    require(llama_decode(context, batch) == 0, "decode");
    llama_synchronize(context);
    const int64_t end = ggml_time_us();
    for (int seq = 1; seq <= n_seq; seq++) { // one logit will do, as each depends on the whole hidden state
        require(isfinite(llama_get_logits_ith(context, seq * n_token - 1)[n_vocab - 1]), "get finite logits");
    }
    llama_batch_free(batch);
    return (end - begin) * 1e-6;
}

static void run(struct llama_context * context) {
    const bool is_fresh = next_number(stdin);
    for (int i = 0, n_step = next_number(stdin); i < n_step; i++) {
        if (is_fresh) {
            llama_memory_clear(llama_get_memory(context), false);
        }
        printf("%c%.6f", i ? ',' : '[', step(context, next_number(stdin)));
    }
    putchar(']');
}

static void obey(const char * command, struct side * side, const char * path) {
    if (strcmp(command, "run") == 0) {
        run(side->context);
        return;
    }
    if (strcmp(command, "stats") == 0) {
        for (const char * text = side->stats(); *text; text++) {
            putchar(*text == '\n' ? ' ' : *text);
        }
        return;
    }
    if (strcmp(command, "open") == 0) {
        open_context(side, path);
    } else if (strcmp(command, "save") == 0) {
        saved = realloc(saved, saved_size = llama_state_seq_get_size(side->context, 0));
        require(saved && llama_state_seq_get_data(side->context, saved, saved_size, 0), "save a sequence");
    } else {
        require(strcmp(command, "restore") == 0, "understand a command");
        require(llama_state_seq_set_data(side->context, saved, saved_size, 0), "restore a sequence");
    }
    printf("null");
}

int main(int argc, char ** argv) {
    require(argc >= 2 && argc <= 1 + MAX_SIDES, "read the arguments");
    ggml_backend_load_all_from_path(BACKEND_DIR);
    llama_backend_init();
    copy_functions(&sides[0], false);
    for (int i = 2; i < argc; i++) {
        attach(&sides[i - 1], argv[i]);
    }
    for (char command[8]; scanf("%7s", command) == 1; puts(""), fflush(stdout)) {
        if (strcmp(command, "device") == 0) {
            ggml_backend_dev_t gpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_GPU);
            printf("\"%s\"", ggml_backend_dev_description(gpu ? gpu : ggml_backend_dev_by_name("CPU")));
        } else {
            const int side = next_number(stdin);
            require(side >= 0 && side < argc - 1, "find the side");
            copy_functions(&sides[side], true);
            obey(command, &sides[side], argv[1]);
            copy_functions(&sides[side], false);
        }
    }
    return 0;
}
