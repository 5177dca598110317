// Asks a stock libllama what it makes of a GGUF file. It runs on the CPU, with attention in F32.
//
//   llama_probe logits MODEL [LORA]   int32 tokens on stdin; each token's F32 logits on stdout
//   llama_probe tokenize MODEL        NUL-terminated texts on stdin; a line of ids for each on stdout

#include "programs.h"

#include <string.h>

static _Alignas(llama_token) char input[1 << 20];

static int write_logits(struct llama_model * model, const char * lora, const llama_token * tokens, int n_token) {
    struct llama_context_params params = llama_context_default_params();
    params.n_ctx = params.n_batch = params.n_ubatch = n_token > 512 ? n_token : 512;
    params.n_threads = params.n_threads_batch = 1;
    params.type_k = params.type_v = GGML_TYPE_F32;
    params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    params.op_offload = false;
    struct llama_context * context = llama_init_from_model(model, params);
    require(context, "make a context");
    if (lora) {
        apply_lora(context, llama_adapter_lora_init(model, lora));
    }
    struct llama_batch batch = llama_batch_init(n_token, 0, 1);
    batch.n_tokens = n_token;
    for (int i = 0; i < n_token; i++) {
        batch.token[i] = tokens[i];
        batch.pos[i] = i;
        batch.n_seq_id[i] = 1;
        batch.seq_id[i][0] = 0;
        batch.logits[i] = true;
    }
    if (llama_decode(context, batch)) {
        return 1;
    }
    for (int i = 0; i < n_token; i++) {
        const size_t n_vocab = llama_vocab_n_tokens(llama_model_get_vocab(model));
        fwrite(llama_get_logits_ith(context, i), sizeof(float), n_vocab, stdout);
    }
    return 0;
}

static int write_tokens(const struct llama_vocab * vocab, const char * texts, const char * end) {
    static llama_token tokens[sizeof input];
    for (const char * text = texts; text < end; text += strlen(text) + 1) {
        const int n_token = llama_tokenize(vocab, text, strlen(text), tokens, sizeof input, true, true);
        for (int i = 0; i < n_token; i++) {
            printf("%d ", tokens[i]);
        }
        puts("");
    }
    return 0;
}

int main(int argc, char ** argv) {
    if (argc < 3) {
        return 2;
    }
    const size_t n_byte = fread(input, 1, sizeof input - 1, stdin);
    ggml_backend_load_all_from_path(BACKEND_DIR);
    struct llama_model_params params = llama_model_default_params();
    params.n_gpu_layers = 0;
    params.use_extra_bufts = false;
    struct llama_model * model = llama_model_load_from_file(argv[2], params);
    if (!model) {
        return 1;
    }
    if (strcmp(argv[1], "logits") == 0) {
        return write_logits(model, argv[3], (const llama_token *) input, n_byte / sizeof(llama_token));
    }
    return write_tokens(llama_model_get_vocab(model), input, input + n_byte);
}
