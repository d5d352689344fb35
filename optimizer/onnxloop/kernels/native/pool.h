// Working memory that is kept from run to run. Threads may share a pool.
#pragma once
#include <stddef.h>
#include <stdint.h>

#include "lock.h"

enum { ALIGNMENT = 64, SPARE_BYTES = 256 };

typedef struct {
    void *(*allocate)(size_t bytes);
    void (*free)(void *allocation);
    struct Block *blocks;
    Lock lock;
} Pool;

// Aligned, and with SPARE_BYTES after it. NULL on failure.
void *pool_acquire(Pool *pool, const void *user, int64_t bytes);
void pool_release(Pool *pool, void *memory);
void pool_release_all(Pool *pool, const void *user);
// Frees the unused blocks of more than `bytes`.
void pool_trim(Pool *pool, int64_t bytes);
void pool_destroy(Pool *pool);
