// A lock for short or rare waits that needs no thread library.
#pragma once
#include <stdatomic.h>
#include <stdbool.h>

#ifdef _WIN32
__declspec(dllimport) int SwitchToThread(void);
#define yield_thread SwitchToThread
#else
#include <sched.h>
#define yield_thread sched_yield
#endif

typedef atomic_bool Lock;

static inline void lock(Lock *held) {
    while (atomic_exchange_explicit(held, true, memory_order_acquire)) yield_thread();
}

static inline void unlock(Lock *held) { atomic_store_explicit(held, false, memory_order_release); }
