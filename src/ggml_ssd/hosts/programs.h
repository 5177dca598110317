// What the C programs that programs.py compiles have in common.

#pragma once

#include <llama.h>
#include <stdio.h>
#include <stdlib.h>

static inline void require(bool condition, const char * what) {
    if (!condition) {
        fprintf(stderr, "failed to %s\n", what);
        exit(1);
    }
}

static inline int next_number(FILE * input) {
    int number;
    require(fscanf(input, "%d", &number) == 1, "read a number");
    return number;
}

static inline void apply_lora(struct llama_context * context, struct llama_adapter_lora * lora) {
    float scale = 1;
#ifdef HAS_LORA_LIST
    require(lora && llama_set_adapters_lora(context, &lora, 1, &scale) == 0, "apply the LoRA");
#else
    require(lora && llama_set_adapter_lora(context, lora, scale) == 0, "apply the LoRA");
#endif
}
