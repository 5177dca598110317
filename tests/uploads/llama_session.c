// Loads models and runs prompts on a host's libllama, with part of the weights on the CPU.
//
//   llama_session BACKEND N_POSED_CARD
//
// A BACKEND of "-" is stock. It answers each command on stdin with a line of JSON:
//
//   load MODEL PATH N_GPU_LAYER PATTERN MAPS   the tensors whose names match PATTERN stay on the CPU
//   unload MODEL
//   open CONTEXT MODEL N_CTX N_UBATCH CACHE_MIB CUT LORA   with CUT, a callback asks for each product; LORA is a path,
//                                              or "-"
//   close CONTEXT
//   run N (CONTEXT N_PROMPT N_GENERATED)...    each in a thread of its own: a hash of the logits, and the seconds
//   leave MIB                                  allocates all but that much of the first card
//   take MIB                                   whether that much more could be allocated
//   probe WAY LENGTH                           see input_probe.h
//   stats                                      the backend's counters, and the first card's free MiB

#include "input_probe.h"
#include "programs.h"

#include <dlfcn.h>
#include <math.h>
#include <pthread.h>
#include <string.h>

enum { MAX_OBJECTS = 4, MAX_WORD = 4096 };

static struct llama_model * models[MAX_OBJECTS];
static struct llama_context * contexts[MAX_OBJECTS];
static void * backend;

static const char * next_word(char * word) {
    require(scanf("%4095s", word) == 1, "read a word");
    return word;
}

static void load(struct llama_model ** model) {
    char path[MAX_WORD], pattern[MAX_WORD];
    struct llama_model_params params = llama_model_default_params();
    next_word(path);
    params.n_gpu_layers = next_number(stdin);
    const struct llama_model_tensor_buft_override on_cpu[] = {{next_word(pattern), ggml_backend_cpu_buffer_type()},
                                                              {0}};
    params.tensor_buft_overrides = on_cpu;
    params.use_extra_bufts = false; // a posed card has no pinned buffers, which would come before those
#ifdef HAS_LOAD_MODE
    params.load_mode = next_number(stdin) ? LLAMA_LOAD_MODE_MMAP : LLAMA_LOAD_MODE_NONE;
#else
    params.use_mmap = next_number(stdin);
    params.use_direct_io = false;
#endif
    require(*model = llama_model_load_from_file(path, params), "load the model");
}

static bool wants_products(struct ggml_tensor * node, bool ask, void * unused) {
    return !ask || node->op == GGML_OP_MUL_MAT || node->op == GGML_OP_MUL_MAT_ID;
}

static void open_context(struct llama_context ** context) {
    struct llama_model * model = models[next_number(stdin)];
    struct llama_context_params params = llama_context_default_params();
    params.n_ctx = params.n_batch = next_number(stdin);
    params.n_ubatch = next_number(stdin);
    params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
    params.n_threads = params.n_threads_batch = getenv("SESSION_THREADS") ? atoi(getenv("SESSION_THREADS")) : 1;
    const size_t cache_bytes = (size_t)next_number(stdin) << 20;
#ifdef HAS_EXPERT_CACHE
    params.moe_cache_size = cache_bytes;
#else
    require(cache_bytes == 0, "find a cache of experts");
#endif
    params.cb_eval = next_number(stdin) ? wants_products : NULL;
    require(*context = llama_init_from_model(model, params), "make a context");

    char path[MAX_WORD];
    if (strcmp(next_word(path), "-") != 0) {
        apply_lora(*context, llama_adapter_lora_init(model, path));
    }
}

struct run {
    pthread_t thread;
    struct llama_context * context;
    int n_prompt, n_generated;
    uint64_t hash;
    double prompt_seconds, generation_seconds;
};

// The tokens are the same in every run.
static double step(struct run * run, int n_token, unsigned * seed) {
    const int n_vocab = llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(run->context)));
    llama_token * tokens = malloc(n_token * sizeof *tokens);
    require(tokens, "make a batch");
    for (int i = 0; i < n_token; i++) {
        tokens[i] = rand_r(seed) % n_vocab;
    }
    const int64_t begin = ggml_time_us();
    require(llama_decode(run->context, llama_batch_get_one(tokens, n_token)) == 0, "decode");
    const float * logits = llama_get_logits_ith(run->context, -1);
    const int64_t end = ggml_time_us();
    for (int i = 0; i < n_vocab; i++) {
        uint32_t bits;
        memcpy(&bits, &logits[i], sizeof bits);
        require(isfinite(logits[i]), "get finite logits");
        run->hash = (run->hash ^ bits) * 0x100000001b3;
    }
    free(tokens);
    return (end - begin) * 1e-6;
}

static void * play(void * own) {
    struct run * run = own;
    unsigned seed = 1;
    llama_memory_clear(llama_get_memory(run->context), false);
    run->prompt_seconds = step(run, run->n_prompt, &seed);
    for (int i = 0; i < run->n_generated; i++) {
        run->generation_seconds += step(run, 1, &seed);
    }
    return NULL;
}

static void run_together(void) {
    struct run runs[MAX_OBJECTS] = {0};
    const int count = next_number(stdin);
    for (struct run * run = runs; run < runs + count; run++) {
        run->context = contexts[next_number(stdin)];
        run->n_prompt = next_number(stdin);
        run->n_generated = next_number(stdin);
        require(pthread_create(&run->thread, NULL, play, run) == 0, "start a thread");
    }
    for (struct run * run = runs; run < runs + count; run++) {
        pthread_join(run->thread, NULL);
        printf("%c{\"hash\": \"%016llx\", \"prompt_seconds\": %f, \"generation_seconds\": %f}", run == runs ? '[' : ',',
               (unsigned long long)run->hash, run->prompt_seconds, run->generation_seconds);
    }
    putchar(']');
}

static size_t free_bytes(void) {
    size_t free, total;
    ggml_backend_dev_memory(ggml_backend_dev_by_name("CUDA0"), &free, &total);
    return free;
}

static ggml_backend_buffer_t allocate(size_t bytes) {
    return ggml_backend_buft_alloc_buffer(ggml_backend_dev_buffer_type(ggml_backend_dev_by_name("CUDA0")), bytes);
}

static void obey(const char * command) {
    if (strcmp(command, "run") == 0) {
        run_together();
    } else if (strcmp(command, "stats") == 0) {
        const char * counters = backend ? ((const char * (*)(void))dlsym(backend, "ggml_ssd_stats"))() : "{}";
        printf("[%s, %zu]", counters, free_bytes() >> 20);
    } else if (strcmp(command, "probe") == 0) {
        char way[MAX_WORD];
        next_word(way);
        probe_inputs(way, (int)next_number(stdin));
    } else if (strcmp(command, "take") == 0) {
        ggml_backend_buffer_t buffer = allocate((size_t)next_number(stdin) << 20);
        printf(buffer ? "true" : "false");
        ggml_backend_buffer_free(buffer);
    } else {
        const int number = next_number(stdin);
        if (strcmp(command, "load") == 0) {
            load(&models[number]);
        } else if (strcmp(command, "unload") == 0) {
            llama_model_free(models[number]);
        } else if (strcmp(command, "open") == 0) {
            open_context(&contexts[number]);
        } else if (strcmp(command, "close") == 0) {
            llama_free(contexts[number]);
        } else {
            require(strcmp(command, "leave") == 0, "understand a command");
            require(allocate(free_bytes() - ((size_t)number << 20)), "fill the card");
        }
        printf("null");
    }
}

int main(int argc, char ** argv) {
    require(argc == 3, "read the arguments");
    ggml_backend_load_all_from_path(BACKEND_DIR);
    if (ggml_backend_reg_by_name("BLAS")) {
        ggml_backend_unload(ggml_backend_reg_by_name("BLAS"));
    }
    llama_backend_init();
    if (strcmp(argv[1], "-") != 0) {
        require(backend = dlopen(argv[1], RTLD_NOW), "open the backend");
        if (atoi(argv[2]) > 0) {
            ((void (*)(int))dlsym(backend, "ggml_ssd_pose_cards"))(atoi(argv[2]));
        }
        require(ggml_backend_load(argv[1]), "load the backend");
    }
    for (char command[8]; scanf("%7s", command) == 1; puts(""), fflush(stdout)) {
        obey(command);
    }
    return 0;
}
