// Working memory that is kept from run to run. Threads may share a pool.
#pragma once
#include <stddef.h>
#include <stdint.h>

#include "lock.h"

enum { ALIGNMENT = 64, SPARE_BYTES = 256, ALWAYS_KEPT = 32 << 20 };

typedef struct {
    void *(*allocate)(size_t bytes);
    void (*free)(void *allocation);
    struct Block *blocks;
    Lock lock;
} Pool;

// Aligned, and with SPARE_BYTES after it. NULL on failure.
void *pool_acquire(Pool *pool, const void *user, int64_t bytes);
void pool_hand_over(Pool *pool, void *memory, const void *user);
static inline void pool_release(Pool *pool, void *memory) { pool_hand_over(pool, memory, NULL); }
void pool_release_all(Pool *pool, const void *user);
// Frees the unused blocks that are far larger than what is `needed`.
void pool_trim(Pool *pool, int64_t needed);
void pool_destroy(Pool *pool);
