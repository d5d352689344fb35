// Kernels for the CPU, on ONNX Runtime's threads.
#include <stdlib.h>

#include "constants.h"
#include "glue.h"

static OrtStatus *create(Instance *instance, const OrtKernelInfo *info) {
    instance->pool = (Pool){.allocate = malloc, .free = free};
    instance->constants = constants_create(instance->kernel->constant_bytes);
    return NULL;
}

static void destroy(Instance *instance) {
    constants_release(instance->constants);
    pool_destroy(&instance->pool);
}

void *acquire_from_pool(Frame *frame, int64_t bytes) { return pool_acquire(&frame->instance->pool, frame, bytes); }
static void release(Frame *frame, void *memory) { pool_release(&frame->instance->pool, memory); }

static void parallel(Call *call, Task *task, void *arguments, size_t count) {
    Frame *frame = (Frame *)call;
    if (count == 1) task(arguments, 0);
    else if (count) failed(frame, ort->KernelContext_ParallelFor(frame->context, task, count, 0, arguments));
}

static const char *compute(Frame *frame) {
    frame->call.parallel = parallel;
    return run_kernel(frame);
}

const Backend ON_CPU = {CPU_PROVIDER, create, destroy, acquire_from_pool, release, NULL, compute, constants_share};
