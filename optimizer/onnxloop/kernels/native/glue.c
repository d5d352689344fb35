// Presents a library's kernels to ONNX Runtime as custom operators. Compiled for the baseline CPU,
// with WITH_<variant> defined for each variant that is linked in.
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "exports.h"
#include "lock.h"
#include "ort_api.h"

enum { ALIGNMENT = 64, SPARE_BYTES = 256, FIRST_CAPACITY = 256, CAPACITY_GROWTH = 4 };

#define TRY(call) do { OrtStatus *failure = (call); if (failure) return failure; } while (0)

static const OrtApi *ort;
static bool has_shape_reference;

static OrtStatus *out_of_memory(void) { return ort->CreateStatus(ORT_FAIL, "onnxloop: out of memory"); }

// ---- Memory

// The header that sits right before a block's aligned memory.
typedef struct Block {
    struct Block *next;
    void *allocation;
    int64_t bytes;
    Call *user; // NULL while the block is free
} Block;

static Block *new_block(int64_t bytes) {
    char *allocation = bytes < 0 ? NULL : malloc((size_t)bytes + sizeof(Block) + ALIGNMENT + SPARE_BYTES);
    if (!allocation) return NULL;
    char *start = allocation + sizeof(Block);
    Block *block = (Block *)(start + -(uintptr_t)start % ALIGNMENT) - 1;
    *block = (Block){.allocation = allocation, .bytes = bytes};
    return block;
}

static void free_blocks(Block *block) {
    for (Block *next; block; block = next) {
        next = block->next;
        free(block->allocation);
    }
}

// One node of one session.
typedef struct {
    const Kernel *kernel;
    size_t total_rank; // of the inputs
    OrtAllocator *device; // NULL on the CPU
    void *constants;
    Block *blocks;
    Lock setup_lock, blocks_lock;
    atomic_bool ready;
    _Atomic int64_t capacity;
} Instance;

// One run of an instance.
typedef struct {
    Call call;
    Instance *instance;
    OrtKernelContext *context;
    OrtStatus *status; // the first failure of ONNX Runtime itself, which says more than the kernel's message
    int held;          // blocks; guarded by blocks_lock
} Frame;

// Takes the smallest free block that fits. Otherwise a new one replaces one that is too small, so an instance
// never has more blocks than were once in use together.
static void *acquire(Call *call, int64_t bytes) {
    if (bytes < 0) return NULL;
    Frame *frame = (Frame *)call;
    Instance *instance = frame->instance;
    Block *best = NULL, **too_small = NULL;
    lock(&instance->blocks_lock);
    for (Block **link = &instance->blocks, *block; (block = *link); link = &block->next) {
        if (block->user) continue;
        if (block->bytes < bytes) too_small = link;
        else if (!best || block->bytes < best->bytes) best = block;
    }
    if (!best && too_small) {
        Block *replaced = *too_small;
        *too_small = replaced->next;
        free(replaced->allocation);
    }
    if (!best && (best = new_block(bytes))) {
        best->next = instance->blocks;
        instance->blocks = best;
    }
    if (best) {
        best->user = call;
        frame->held++;
    }
    unlock(&instance->blocks_lock);
    return best ? best + 1 : NULL;
}

static void release(Call *call, void *memory) {
    if (!memory) return;
    Frame *frame = (Frame *)call;
    lock(&frame->instance->blocks_lock);
    ((Block *)memory - 1)->user = NULL;
    frame->held--;
    unlock(&frame->instance->blocks_lock);
}

// ONNX Runtime's arena knows the stream of a scratch buffer, and lends it to no other while work on it is pending.
static void *acquire_on_device(Call *call, int64_t bytes) {
    Frame *frame = (Frame *)call;
    OrtAllocator *device = frame->instance->device;
    void *memory = NULL;
    if (!call->stream) return device->Alloc(device, bytes + 1);
    OrtStatus *status = ort->KernelContext_GetScratchBuffer(frame->context, device->Info(device), bytes + 1, &memory);
    if (status) ort->ReleaseStatus(status);
    return memory;
}

static void release_on_device(Call *call, void *memory) {
    OrtAllocator *device = ((Frame *)call)->instance->device;
    device->Free(device, memory);
}

// ---- Running

// Stands in for the data of an empty tensor, which ONNX Runtime gives as NULL.
static _Alignas(ALIGNMENT) char nothing[SPARE_BYTES];

static OrtStatus *data_of(const OrtValue *value, void **data) {
    TRY(ort->GetTensorMutableData((OrtValue *)value, data));
    if (!*data) *data = nothing;
    return NULL;
}

static bool failed(Frame *frame, OrtStatus *status) {
    if (status && frame->status) ort->ReleaseStatus(status);
    else if (status) frame->status = status;
    return status != NULL;
}

static void *output(Call *call, int index, const int64_t *shape, int rank) {
    Frame *frame = (Frame *)call;
    OrtValue *value = NULL;
    void *data;
    if (failed(frame, ort->KernelContext_GetOutput(frame->context, index, shape, rank, &value)) || !value) return NULL;
    return failed(frame, data_of(value, &data)) ? NULL : data;
}

static void parallel(Call *call, Task *task, void *arguments, size_t count) {
    Frame *frame = (Frame *)call;
    if (count == 1) task(arguments, 0);
    else if (count) failed(frame, ort->KernelContext_ParallelFor(frame->context, task, count, 0, arguments));
}

// Newer runtimes lend out the shape. Older ones allocate a copy, of which `room` takes up to `expected` sizes.
static OrtStatus *shape_of(const OrtValue *value, int64_t *room, size_t expected, const int64_t **shape, size_t *rank) {
    int type;
    if (has_shape_reference) return ort->GetTensorElementTypeAndShapeDataReference(value, &type, shape, rank);
    OrtTensorTypeAndShapeInfo *info;
    TRY(ort->GetTensorTypeAndShape(value, &info));
    OrtStatus *status = ort->GetDimensionsCount(info, rank);
    if (!status && *rank == expected) status = ort->GetDimensions(info, room, expected);
    ort->ReleaseTensorTypeAndShapeInfo(info);
    *shape = room;
    return status;
}

static OrtStatus *gather(const Kernel *kernel, OrtKernelContext *context, void **inputs, const int64_t **shapes,
                         int64_t *room) {
    for (int i = 0; i < kernel->input_count; i++) {
        const OrtValue *value = NULL;
        size_t rank, expected = kernel->inputs[i].rank;
        TRY(ort->KernelContext_GetInput(context, i, &value));
        if (!value) return ort->CreateStatus(ORT_INVALID_ARGUMENT, "an input is missing");
        TRY(shape_of(value, room, expected, &shapes[i], &rank));
        if (rank != expected) {
            char message[96];
            snprintf(message, sizeof message, "input %d has rank %d, but was compiled for rank %d", i, (int)rank,
                     (int)expected);
            return ort->CreateStatus(ORT_INVALID_ARGUMENT, message);
        }
        TRY(data_of(value, &inputs[i]));
        room += expected;
    }
    return NULL;
}

// Takes back whatever blocks `entry` still holds, so a kernel may return from anywhere.
static const char *enter(Frame *frame, Entry *entry) {
    const char *message = entry(&frame->call);
    if (frame->held) {
        lock(&frame->instance->blocks_lock);
        for (Block *block = frame->instance->blocks; block; block = block->next)
            if (block->user == &frame->call) block->user = NULL;
        frame->held = 0;
        unlock(&frame->instance->blocks_lock);
    }
    return message;
}

// A setup that fails is tried again by the next run.
static const char *set_up(Frame *frame) {
    Instance *instance = frame->instance;
    if (instance->ready) return NULL;
    lock(&instance->setup_lock);
    const char *message = instance->ready ? NULL : enter(frame, instance->kernel->setup);
    instance->ready = !message;
    unlock(&instance->setup_lock);
    return message;
}

static const char *run(Frame *frame) {
    Instance *instance = frame->instance;
    const char *message;
    while ((message = enter(frame, instance->kernel->run)) && *message == *NEEDS_CAPACITY) {
        if (frame->call.capacity > INT64_MAX / CAPACITY_GROWTH) return "a loop does not end";
        frame->call.capacity *= CAPACITY_GROWTH;
    }
    // Only a capacity that worked is kept: one runaway input must not make every later run ask for too much.
    if (!message && frame->call.capacity > instance->capacity) instance->capacity = frame->call.capacity;
    return message;
}

static OrtStatus *compute(void *state, OrtKernelContext *context) {
    Instance *instance = state;
    const Kernel *kernel = instance->kernel;
    void *inputs[kernel->input_count + 1];
    const int64_t *shapes[kernel->input_count + 1];
    int64_t room[instance->total_rank + 1];
    TRY(gather(kernel, context, inputs, shapes, room));
    Frame frame = {
        .call = {.inputs = (const void *const *)inputs, .shapes = shapes, .constants = instance->constants,
                 .capacity = instance->capacity, .output = output, .acquire = acquire, .release = release,
                 .parallel = parallel},
        .instance = instance,
        .context = context,
    };
    if (instance->device) {
        frame.call.acquire = acquire_on_device;
        frame.call.release = release_on_device;
        TRY(ort->KernelContext_GetGPUComputeStream(context, &frame.call.stream));
    }
    const char *message = set_up(&frame);
    if (!message) message = run(&frame);
    return frame.status || !message ? frame.status : ort->CreateStatus(ORT_FAIL, message);
}

// ---- Operators

typedef struct {
    OrtCustomOp base;
    const Kernel *kernel;
    bool on_device;
} Operator;

#ifndef CUDA_PROVIDER // the tests have a stand-in driver whose device is the CPU
#define CUDA_PROVIDER "CUDAExecutionProvider"
#endif
#define CPU_PROVIDER "CPUExecutionProvider"

static const Kernel *kernel_of(const OrtCustomOp *op) { return ((const Operator *)op)->kernel; }
static const char *name(const OrtCustomOp *op) { return kernel_of(op)->name; }
static bool on_device(const OrtCustomOp *op) { return ((const Operator *)op)->on_device; }
static const char *provider(const OrtCustomOp *op) { return on_device(op) ? CUDA_PROVIDER : CPU_PROVIDER; }
static size_t input_count(const OrtCustomOp *op) { return kernel_of(op)->input_count; }
static size_t output_count(const OrtCustomOp *op) { return kernel_of(op)->output_count; }
static int input_type(const OrtCustomOp *op, size_t i) { return kernel_of(op)->inputs[i].type; }
static int output_type(const OrtCustomOp *op, size_t i) { return kernel_of(op)->outputs[i].type; }
static int required(const OrtCustomOp *op, size_t i) { return 0; }
static int input_memory(const OrtCustomOp *op, size_t i) { return kernel_of(op)->inputs[i].on_host ? CPU_INPUT : 0; }

static void destroy(void *state) {
    Instance *instance = state;
    if (!instance) return;
    if (instance->constants && instance->device) instance->device->Free(instance->device, instance->constants);
    else if (instance->constants) free_blocks((Block *)instance->constants - 1);
    if (instance->device) ort->ReleaseAllocator(instance->device);
    free_blocks(instance->blocks);
    free(instance);
}

static OrtStatus *allocate_constants(Instance *instance, const OrtKernelInfo *info, bool on_device) {
    const int64_t bytes = instance->kernel->constant_bytes;
    if (on_device) {
        TRY(ort->KernelInfoGetAllocator(info, 0, &instance->device));
        instance->constants = instance->device->Alloc(instance->device, bytes + 1);
    } else {
        Block *block = new_block(bytes);
        instance->constants = block ? block + 1 : NULL;
    }
    return instance->constants ? NULL : out_of_memory();
}

static OrtStatus *create(const OrtCustomOp *op, const OrtApi *api, const OrtKernelInfo *info, void **state) {
    const Kernel *kernel = kernel_of(op);
    Instance *instance = malloc(sizeof *instance);
    if (!instance) return out_of_memory();
    *instance = (Instance){.kernel = kernel, .ready = !kernel->setup, .capacity = FIRST_CAPACITY};
    for (int i = 0; i < kernel->input_count; i++) instance->total_rank += kernel->inputs[i].rank;
    OrtStatus *status = allocate_constants(instance, info, on_device(op));
    if (status) destroy(instance);
    else *state = instance;
    return status;
}

static const OrtCustomOp OPERATOR = {
    .version = OLDEST_API,
    .GetName = name,
    .GetExecutionProviderType = provider,
    .GetInputType = input_type,
    .GetInputTypeCount = input_count,
    .GetOutputType = output_type,
    .GetOutputTypeCount = output_count,
    .GetInputCharacteristic = required,
    .GetOutputCharacteristic = required,
    .GetInputMemoryType = input_memory,
    .CreateKernelV2 = create,
    .KernelComputeV2 = compute,
    .KernelDestroy = destroy,
};

// ---- Registering

#ifdef __x86_64__
#include <cpuid.h>

// Whether the CPU has these features of leaf 7 beside FMA and F16C, and the system saves these registers.
static bool has_features(unsigned features, unsigned registers) {
    const unsigned basic = bit_AVX | bit_FMA | bit_F16C | bit_OSXSAVE;
    unsigned a, b, c, d;
    if (!__get_cpuid(1, &a, &b, &c, &d) || (c & basic) != basic) return false;
    if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || (b & features) != features) return false;
    __asm__ volatile("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
    return (a & registers) == registers;
}

#define AVX2_FEATURES (bit_AVX2 | bit_BMI | bit_BMI2)
static inline bool runs_avx2(void) { return has_features(AVX2_FEATURES, 0x06); }
static inline bool runs_avx512(void) {
    return has_features(AVX2_FEATURES | bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL, 0xe6);
}
#else
static inline bool runs_neon(void) { return true; }
#endif

typedef struct {
    const char *name;
    bool (*runs)(void);
    const Kernel *const *kernels; // NULL if this library lacks the variant
    OrtCustomOpDomain *domain;    // made once, and shared by all sessions
    Operator *operators;
} Variant;

#ifndef WITH_avx512
#define kernels_avx512 NULL
#endif
#ifndef WITH_avx2
#define kernels_avx2 NULL
#endif

// Widest first.
static Variant variants[] = {
#ifdef __x86_64__
    {.name = "avx512", .runs = runs_avx512, .kernels = kernels_avx512},
    {.name = "avx2", .runs = runs_avx2, .kernels = kernels_avx2},
#else
    {.name = "neon", .runs = runs_neon, .kernels = kernels_neon},
#endif
    {.name = NULL},
};

// ONNXLOOP_VARIANT names the widest variant allowed; a name that is none of them allows none.
static Variant *choose_variant(void) {
    const char *limit = getenv("ONNXLOOP_VARIANT");
    Variant *variant = variants;
    while (limit && *limit && variant->name && strcmp(variant->name, limit)) variant++;
    while (variant->name && !(variant->kernels && variant->runs())) variant++;
    return variant->name ? variant : NULL;
}

static void drop_domain(Variant *variant) {
    if (variant->domain) ort->ReleaseCustomOpDomain(variant->domain);
    free(variant->operators);
    variant->domain = NULL;
    variant->operators = NULL;
}

static OrtStatus *make_domain(Variant *variant) {
    size_t count = 0;
    while (variant->kernels[count]) count++;
    if (!(variant->operators = calloc(2 * count + 1, sizeof(Operator)))) return out_of_memory();
    TRY(ort->CreateCustomOpDomain("onnxloop", &variant->domain));
    Operator *next = variant->operators;
    for (size_t i = 0; i < count; i++) {
#ifdef WITH_cuda
        *next = (Operator){OPERATOR, kernels_cuda[i], true};
        TRY(ort->CustomOpDomain_Add(variant->domain, &next++->base));
        if (!strcmp(CUDA_PROVIDER, CPU_PROVIDER)) continue;
#endif
        *next = (Operator){OPERATOR, variant->kernels[i], false};
        TRY(ort->CustomOpDomain_Add(variant->domain, &next++->base));
    }
    return NULL;
}

// ONNX Runtime unloads the library with the last session that uses it, and may load it again later.
__attribute__((destructor)) static void unload(void) {
    for (Variant *variant = variants; variant->name; variant++) drop_domain(variant);
}

// The API version is the release's minor number. Asking for one that is too new would print a complaint.
static int api_version(const OrtApiBase *base) {
    const char *dot = strchr(base->GetVersionString(), '.');
    return dot ? atoi(dot + 1) : 0;
}

// Where nothing is registered, the model's own functions run instead.
EXPORT OrtStatus *RegisterCustomOps(OrtSessionOptions *options, const OrtApiBase *base) {
    static Lock registering;
    Variant *variant = choose_variant();
    bool lends_shapes = api_version(base) >= SHAPE_REFERENCE_API;
    const OrtApi *api = base->GetApi(lends_shapes ? SHAPE_REFERENCE_API : OLDEST_API);
    if (!variant || !api) return NULL;
    lock(&registering);
    if (!ort) {
        ort = api;
        has_shape_reference = lends_shapes;
    }
    OrtStatus *status = variant->domain ? NULL : make_domain(variant);
    if (status) drop_domain(variant);
    unlock(&registering);
    return status ? status : ort->AddCustomOpDomain(options, variant->domain);
}
