// The CUDA driver, reached at run time so that the library builds and loads where there is none.
#pragma once
#include "entry.h"

typedef struct {
    const char *name;
    int threads;
    int team; // blocks that wait for each other; EVERY_BLOCK if all do
} Function;

typedef struct {
    int major; // the compute capability that it is for; 0 for PTX, which any later card takes
    const void *bytes;
} Image;

enum { EVERY_BLOCK = 0, MOST_SHARED_BYTES = 96 * 1024 };

// Each generated file defines these. The first image that fits is used; a NULL entry ends each list.
extern const Function cuda_functions[];
extern const Image cuda_images[];

// All return NULL or a message. Only `read_back` waits.
const char *cuda_launch(Call *call, int function, int64_t blocks, int64_t shared_bytes, void **arguments);
const char *cuda_clear(Call *call, void *memory, int64_t bytes);
const char *cuda_read_back(Call *call, void *host, const void *device, int64_t bytes);
