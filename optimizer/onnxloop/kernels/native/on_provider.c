// CUDA kernels under the CUDA provider, which has the tensors on the device and lends its stream and allocator.
#include "card.h"
#include "glue.h"

#ifndef CUDA_PROVIDER // the tests have a stand-in driver whose device is the CPU
#define CUDA_PROVIDER "CUDAExecutionProvider"
#endif

// The provider may be given any of the cards.
const char *provider_obstacle(int kernel) {
    int count;
    CHECK(reach_driver());
    CUDA(cuDeviceGetCount(&count));
    for (int device = 0; device < count; device++) CHECK(card_obstacle(device, kernel));
    return NULL;
}

static OrtStatus *create(Instance *instance, const OrtKernelInfo *info) {
    OrtAllocator *device;
    has_other_readers = true;
    TRY(ort->KernelInfoGetAllocator(info, 0, &device));
    instance->state = device;
    instance->constants = device->Alloc(device, instance->kernel->constant_bytes + 1);
    return NULL;
}

static void destroy(Instance *instance) {
    OrtAllocator *device = instance->state;
    if (instance->constants) device->Free(device, instance->constants);
    if (device) ort->ReleaseAllocator(device);
}

// ONNX Runtime's arena knows the stream of a scratch buffer, and lends it to no other while work on it is pending.
static void *acquire(Frame *frame, int64_t bytes) {
    OrtAllocator *device = frame->instance->state;
    void *memory = NULL;
    if (!frame->call.stream) return device->Alloc(device, bytes + 1);
    OrtStatus *status = ort->KernelContext_GetScratchBuffer(frame->context, device->Info(device), bytes + 1, &memory);
    if (status) ort->ReleaseStatus(status);
    return memory;
}

static void release(Frame *frame, void *memory) {
    OrtAllocator *device = frame->instance->state;
    device->Free(device, memory);
}

static const char *compute(Frame *frame) {
    if (failed(frame, ort->KernelContext_GetGPUComputeStream(frame->context, &frame->call.stream))) return "no stream";
    return run_kernel(frame);
}

const Backend ON_CUDA_PROVIDER = {CUDA_PROVIDER, create, destroy, acquire, release, NULL, compute};
