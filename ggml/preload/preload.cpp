// libggml-ssd-preload.so, for LD_PRELOAD. Where llama.cpp's own backends are linked in, which is its default, most of
// its tools never read GGML_BACKEND_PATH. All of them call llama_backend_init, so this loads the backend after that.
//
// Every child process gets it too, so it does nothing until then and needs only the C library.

#include <dlfcn.h>
#include <stdlib.h>

namespace {

// A caller that was loaded with dlopen may be alone in seeing llama.cpp's libraries.
void * find(const char * symbol, const void * caller) {
    if (void * next = dlsym(RTLD_NEXT, symbol)) {
        return next;
    }
    Dl_info object;
    void * handle = dladdr(caller, &object) ? dlopen(object.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : nullptr;
    return handle ? dlsym(handle, symbol) : nullptr;
}

} // namespace

extern "C" __attribute__((visibility("default"))) void llama_backend_init() {
    const void * caller = __builtin_return_address(0);
    if (void * original = find("llama_backend_init", caller)) {
        reinterpret_cast<void (*)()>(original)();
    }
    const char * path = getenv("GGML_BACKEND_PATH");
    void * load = find("ggml_backend_load", caller);
    if (path && *path && load && !dlopen(path, RTLD_LAZY | RTLD_NOLOAD)) {
        reinterpret_cast<void * (*)(const char *)>(load)(path);
    }
}
