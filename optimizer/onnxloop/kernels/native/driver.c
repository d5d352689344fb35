#include "driver.h"

#include <stdlib.h>

#include "lock.h"

#ifdef _WIN32
__declspec(dllimport) void *LoadLibraryA(const char *);
__declspec(dllimport) void *GetProcAddress(void *, const char *);
#define open_driver() LoadLibraryA("nvcuda.dll")
#define dlsym GetProcAddress
#else
#include <dlfcn.h>
#ifndef CUDA_DRIVER
#define CUDA_DRIVER "libcuda.so.1"
#endif
#define open_driver() dlopen(CUDA_DRIVER, RTLD_NOW)
#endif

enum { PROCESSOR_COUNT = 16, CAPABILITY_MAJOR = 75, FUNCTION_SHARED_BYTES = 8, MOST_CONTEXTS = 64 };

#define DRIVER(X)                                                                                           \
    X(cuGetErrorString, int, const char **)                                                                 \
    X(cuCtxGetCurrent, void **)                                                                             \
    X(cuCtxGetDevice, int *)                                                                                \
    X(cuDeviceGetAttribute, int *, int, int)                                                                \
    X(cuModuleLoadData, void **, const void *)                                                              \
    X(cuModuleGetFunction, void **, void *, const char *)                                                   \
    X(cuFuncSetAttribute, void *, int, int)                                                                 \
    X(cuOccupancyMaxActiveBlocksPerMultiprocessor, int *, void *, int, size_t)                              \
    X(cuLaunchKernel, void *, int, int, int, int, int, int, int, void *, void **, void **)                  \
    X(cuLaunchCooperativeKernel, void *, int, int, int, int, int, int, int, void *, void **)                \
    X(cuMemsetD8Async, void *, unsigned char, size_t, void *)                                               \
    X(cuMemcpyDtoHAsync_v2, void *, const void *, size_t, void *)                                           \
    X(cuStreamSynchronize, void *)

#define DECLARE(name, ...) static int (*name)(__VA_ARGS__);
DRIVER(DECLARE)

#define TRY(call) do { int failure = (call); if (failure) return message_of(failure); } while (0)

static const char *message_of(int failure) {
    const char *message = NULL;
    cuGetErrorString(failure, &message);
    return message ? message : "the CUDA driver failed";
}

// The device code, as loaded into one context. It stays for the life of the process.
typedef struct {
    void *context, **functions;
    int processors;
} Module;

static Lock loading;
static Module modules[MOST_CONTEXTS];

static const char *reach_driver(void) {
    static atomic_bool reached;
    if (reached) return NULL;
    void *driver = open_driver();
    if (!driver) return "the CUDA driver is not installed";
#define RESOLVE(name, ...) if (!(name = dlsym(driver, #name))) return "the CUDA driver lacks " #name;
    DRIVER(RESOLVE)
    reached = true;
    return NULL;
}

static const char *load(Module *module) {
    int device, major, count = 0;
    void *code;
    TRY(cuCtxGetDevice(&device));
    TRY(cuDeviceGetAttribute(&module->processors, PROCESSOR_COUNT, device));
    TRY(cuDeviceGetAttribute(&major, CAPABILITY_MAJOR, device));
    if (major < 8) return "the CUDA kernels need a card of compute capability 8.0 or later";
    const Image *image = cuda_images;
    while (image->major && image->major != major) image++;
    TRY(cuModuleLoadData(&code, image->bytes));
    while (cuda_functions[count].name) count++;
    if (!(module->functions = realloc(module->functions, (count + 1) * sizeof(void *)))) return "out of memory";
    for (int i = 0; i < count; i++) {
        TRY(cuModuleGetFunction(&module->functions[i], code, cuda_functions[i].name));
        TRY(cuFuncSetAttribute(module->functions[i], FUNCTION_SHARED_BYTES, MOST_SHARED_BYTES));
    }
    return NULL;
}

static const char *current_module(Module **found) {
    void *context = NULL;
    const char *message = reach_driver();
    if (message) return message;
    TRY(cuCtxGetCurrent(&context));
    if (!context) return "this thread has no CUDA context";
    lock(&loading);
    Module *module = modules;
    while (module < modules + MOST_CONTEXTS && module->context && module->context != context) module++;
    if (module == modules + MOST_CONTEXTS) message = "too many CUDA contexts";
    else if (!module->context && !(message = load(module))) module->context = context;
    unlock(&loading);
    *found = module;
    return message;
}

// Every kernel strides over its work, so any number of blocks that holds whole teams gives the same result.
const char *cuda_launch(Call *call, int index, int64_t blocks, int64_t shared_bytes, void **arguments) {
    Module *module;
    if (blocks <= 0) return NULL;
    const char *message = current_module(&module);
    if (message) return message;
    void *code = module->functions[index];
    const int threads = cuda_functions[index].threads, team = cuda_functions[index].team;
    if (team == 1 || blocks == 1) {
        TRY(cuLaunchKernel(code, blocks < 1 << 20 ? blocks : 1 << 20, 1, 1, threads, 1, 1, shared_bytes, call->stream,
                           arguments, NULL));
        return NULL;
    }
    int resident;
    TRY(cuOccupancyMaxActiveBlocksPerMultiprocessor(&resident, code, threads, shared_bytes));
    resident *= module->processors;
    if (blocks > resident) blocks = team == EVERY_BLOCK ? resident : resident / team * team;
    if (!blocks) return "this card has too few multiprocessors for the CUDA kernels";
    TRY(cuLaunchCooperativeKernel(code, blocks, 1, 1, threads, 1, 1, shared_bytes, call->stream, arguments));
    return NULL;
}

const char *cuda_clear(Call *call, void *memory, int64_t bytes) {
    const char *message = reach_driver();
    if (message) return message;
    TRY(cuMemsetD8Async(memory, 0, bytes, call->stream));
    return NULL;
}

const char *cuda_read_back(Call *call, void *host, const void *device, int64_t bytes) {
    const char *message = reach_driver();
    if (message) return message;
    if (bytes) TRY(cuMemcpyDtoHAsync_v2(host, device, bytes, call->stream));
    TRY(cuStreamSynchronize(call->stream));
    return NULL;
}
