// What generated CUDA code uses beside scalar.h.
#pragma once
#include "scalar.h"

#ifndef EMULATED // the tests run this code on the CPU, with their own meaning for these
#define UNROLL _Pragma("unroll")
#define PRAGMA(text) _Pragma(#text)
#define UNROLL_BY(count) PRAGMA(unroll count)
#define WAIT()
extern __shared__ __align__(16) char shared_memory[];
#endif

// The value in the thread at `distance` among `parts` neighbours, which all call this together.
template <typename T> PRIMITIVE T from_neighbour(T x, int distance, int parts) {
    const unsigned group = parts == 32 ? ~0u : ((1u << parts) - 1) << (threadIdx.x % 32 / parts * parts);
    return __shfl_xor_sync(group, x, distance);
}

// status[0] keeps the first failed check. Checks are numbered in the order of their launches.
PRIMITIVE void fail(u64 *status, int check) { atomicCAS(status, 0ull, (u64)check); }

PRIMITIVE bool failed_before(const u64 *status, int check) {
    const u64 failed = *(const volatile u64 *)status;
    return failed && failed < (u64)check;
}

// For blocks that are all resident. `arrivals` starts at 0 and only grows; `passed` is each thread's copy of it.
PRIMITIVE void grid_barrier(u64 *arrivals, u64 *passed) {
    __syncthreads();
    if (gridDim.x == 1) return;
    *passed += gridDim.x;
    if (threadIdx.x == 0) {
        __threadfence();
        atomicAdd(arrivals, 1ull);
        while (*(volatile u64 *)arrivals < *passed) WAIT();
        __threadfence();
    }
    __syncthreads();
}

// The blocks of a team pass results in words that also hold the turn, so a reader needs no fence and no barrier.
PRIMITIVE void publish(u64 *slot, u32 turn, f32 x) { *(volatile u64 *)slot = (u64)turn << 32 | __float_as_uint(x); }
PRIMITIVE u64 peek(const u64 *slot) { return *(const volatile u64 *)slot; }
PRIMITIVE bool is_stale(u64 word, u32 turn) { return (u32)(word >> 32) != turn; }
PRIMITIVE f32 value_in(u64 word) { return __uint_as_float((u32)word); }
