/* CUDA libraries that keep memory, copy it and count, but compute nothing. Any function not here returns success. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { LAUNCHES, UPLOADS, DOWNLOADS, DEVICE_COPIES, SYNCHRONIZATIONS, REPLAYS, FORBIDDEN, COUNTERS };
long hollow_counts[COUNTERS];
struct { int major, minor, processors, shared, driver; } card = {9, 0, 32, 65536, 13000};

typedef struct { void *to; const void *from; size_t size; } Copy;
typedef struct { int length; Copy copies[64]; } Graph;
static _Thread_local Graph *capturing;
static _Atomic int captures;

/* What CUDA does not allow while another thread captures. */
static int unsafe_call(void) { hollow_counts[FORBIDDEN] += captures && !capturing; return 0; }

#define LAUNCH(name) int name(void) { hollow_counts[LAUNCHES]++; return 0; }
LAUNCH(__cudaLaunchKernel) LAUNCH(cudaLaunchKernel) LAUNCH(cublasGemmEx) LAUNCH(cublasSgeam) LAUNCH(cublasSgemm_v2)
LAUNCH(cublasSgemmBatched) LAUNCH(cublasSgemmStridedBatched) LAUNCH(cublasScopy_v2) LAUNCH(cublasLtMatmul)
LAUNCH(cudnnReduceTensor) LAUNCH(cudnnRNNForward) LAUNCH(cuLaunchKernel) LAUNCH(cuLaunchCooperativeKernel)

#define CREATE(name) int name(void **handle) { *handle = malloc(1); return unsafe_call(); }
CREATE(cudaStreamCreate) CREATE(cudaStreamCreateWithFlags) CREATE(cudaEventCreate) CREATE(cudaEventCreateWithFlags)
CREATE(cublasCreate_v2) CREATE(cublasLtCreate) CREATE(cudnnCreate)

#define SUCCEED(name) int name(void) { return 0; }
SUCCEED(cuCtxGetDevice) SUCCEED(cuModuleLoadData) SUCCEED(cuModuleGetFunction) SUCCEED(cuFuncSetAttribute)
SUCCEED(cuMemsetD8Async) SUCCEED(cuModuleUnload) SUCCEED(cuCtxPushCurrent_v2) SUCCEED(cuCtxPopCurrent_v2)
SUCCEED(cuMemFree_v2) SUCCEED(cuInit) SUCCEED(cuGetErrorString)

#define ANSWER(name, value) int name(int *answer) { *answer = value; return 0; }
ANSWER(cudaGetDeviceCount, 1) ANSWER(cuDeviceGetCount, 1) ANSWER(cudaGetDevice, 0) ANSWER(cudaDeviceGetAttribute, 32)
ANSWER(cudaDriverGetVersion, 13000) ANSWER(cudaRuntimeGetVersion, 13000)
ANSWER(cuDriverGetVersion, card.driver) ANSWER(cuOccupancyMaxActiveBlocksPerMultiprocessor, 16)

int cuDeviceGetAttribute(int *value, int name) {
    *value = name == 16 ? card.processors : name == 75 ? card.major : name == 76 ? card.minor : card.shared;
    return 0;
}

int cuCtxGetCurrent(void **context) { *context = hollow_counts; return 0; }
int cuDevicePrimaryCtxRetain(void **context) { return cuCtxGetCurrent(context); }
int cuMemAlloc_v2(void **memory, size_t size) { return posix_memalign(memory, 256, size); }
int cuMemcpyHtoDAsync_v2(void) { hollow_counts[UPLOADS]++; return 0; }
int cuMemcpyDtoHAsync_v2(void *to, void *from, size_t size) { hollow_counts[DOWNLOADS]++; memset(to, 0, size); return 0; }
int cuStreamSynchronize(void) { hollow_counts[SYNCHRONIZATIONS]++; return 0; }
int cuGetExportTable(void) { return 801; } /* not supported: NVRTC asks for the driver's cache */
size_t cudnnGetVersion(void) { return 91000; }
int cudaMemGetInfo(size_t *available, size_t *total) { *available = *total = 1ul << 32; return 0; }
int cudaMalloc(void **memory, size_t size) { return unsafe_call() + posix_memalign(memory, 256, size); }
int cudaMallocHost(void **memory, size_t size) { return cudaMalloc(memory, size); }
int cudaFree(void *memory) { free(memory); return 0; }
int cudaFreeHost(void *memory) { return cudaFree(memory); }
int cudaStreamSynchronize(void) { hollow_counts[SYNCHRONIZATIONS]++; return unsafe_call(); }

int cudaGetDeviceProperties(int *properties) {
    /* From cudaDeviceProp.regsPerBlock: registers, warp size, pitch, block and grid limits, constants, version. */
    static const int limits[] = {65536, 32, 0, 1, 1024, 1024, 1024, 64, 2147483647, 65535, 65535, 0, 65536, 0, 9, 0};
    memcpy(properties + 76, limits, sizeof limits);
    return 0;
}

int cudaMemcpy(void *to, const void *from, size_t size, int kind) {
    if (kind && (size || kind != 3)) hollow_counts[kind == 1 ? UPLOADS : kind == 2 ? DOWNLOADS : DEVICE_COPIES]++;
    memmove(to, from, size);
    return 0;
}

int cudaMemcpyAsync(void *to, const void *from, size_t size, int kind) {
    if (!capturing) return cudaMemcpy(to, from, size, kind);
    capturing->copies[capturing->length++ % 64] = (Copy){to, from, size};
    return 0;
}

int cudaStreamBeginCapture(void) { capturing = calloc(1, sizeof(Graph)); captures++; usleep(100000); return 0; }
int cudaStreamIsCapturing(void *stream, int *status) { *status = capturing != 0; return 0; }
int cudaStreamEndCapture(void *stream, Graph **graph) { *graph = capturing; captures--; capturing = 0; return 0; }
int cudaGraphInstantiate(Graph **instance, Graph *graph) { *instance = graph; return 0; }

int cudaGraphLaunch(Graph *graph) {
    hollow_counts[REPLAYS]++;
    for (Copy *copy = graph->copies; copy < graph->copies + graph->length; copy++)
        memmove(copy->to, copy->from, copy->size);
    return 0;
}
