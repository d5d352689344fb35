// What the host side of a generated kernel uses.
#pragma once
#include "exports.h"

#define INLINED static inline __attribute__((always_inline))
#define SEPARATE static __attribute__((noinline))
#define FAIL(message) do { error = message; goto done; } while (0)
#define TOO_LARGE ((int64_t)1 << 48)

static inline double larger(double a, double b) { return a > b ? a : b; }

// The offset of `bytes` more in a block. The gap keeps equal buffers from meeting in the same cache sets.
static inline int64_t reserve(int64_t *total, double bytes) {
    const int64_t offset = *total;
    *total += bytes < TOO_LARGE ? ((int64_t)bytes + 63) / 64 * 64 + 192 : TOO_LARGE;
    return offset;
}

static inline void report(const char **slot, const char *error) {
    if (error) __atomic_store_n(slot, error, __ATOMIC_RELAXED);
}
