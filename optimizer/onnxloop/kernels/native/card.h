// The CUDA driver and its cards, reached at run time so that the library builds and loads where there is none.
#pragma once
#include <stdbool.h>

#include "driver.h"

#define DRIVER(X)                                                                            \
    X(cuInit, int)                                                                           \
    X(cuGetErrorString, int, const char **)                                                  \
    X(cuDriverGetVersion, int *)                                                             \
    X(cuDeviceGetCount, int *)                                                               \
    X(cuDeviceGetAttribute, int *, int, int)                                                 \
    X(cuDevicePrimaryCtxRetain, void **, int)                                                \
    X(cuCtxGetCurrent, void **)                                                              \
    X(cuCtxGetDevice, int *)                                                                 \
    X(cuCtxPushCurrent_v2, void *)                                                           \
    X(cuCtxPopCurrent_v2, void **)                                                           \
    X(cuModuleLoadData, void **, const void *)                                               \
    X(cuModuleUnload, void *)                                                                \
    X(cuModuleGetFunction, void **, void *, const char *)                                    \
    X(cuFuncSetAttribute, void *, int, int)                                                  \
    X(cuOccupancyMaxActiveBlocksPerMultiprocessor, int *, void *, int, size_t)               \
    X(cuLaunchKernel, void *, int, int, int, int, int, int, int, void *, void **, void **)   \
    X(cuLaunchCooperativeKernel, void *, int, int, int, int, int, int, int, void *, void **) \
    X(cuMemAlloc_v2, void **, size_t)                                                        \
    X(cuMemFree_v2, void *)                                                                  \
    X(cuMemsetD8Async, void *, unsigned char, size_t, void *)                                \
    X(cuMemcpyHtoDAsync_v2, void *, const void *, size_t, void *)                            \
    X(cuMemcpyDtoHAsync_v2, void *, const void *, size_t, void *)                            \
    X(cuStreamSynchronize, void *)

#define DECLARE(name, ...) int (*name)(__VA_ARGS__);
extern struct Driver { DRIVER(DECLARE) } driver;

#define CHECK(call) do { const char *failure = (call); if (failure) return failure; } while (0)
#define CUDA(call) CHECK(message_of(driver.call))

typedef struct {
    int capability, processors, shared_bytes, cooperates;
    const Image *image;
} Card;

// card.c. All return NULL or a message, and none needs a context.
const char *message_of(int status);
const char *reach_driver(void);
const char *describe_card(int device, Card *card);
const char *card_obstacle(int device, int kernel); // why this card cannot run the kernel

// launch.c: loads the device code into the current context, unless it is there.
const char *load_code(void);
