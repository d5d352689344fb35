// All that a library exports: its entry point, and for each variant the same kernels in the same order, then NULL.
#pragma once
#include "kernel.h"

#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#else
#define EXPORT __attribute__((visibility("default")))
#endif

EXPORT extern const Kernel *const kernels_avx512[], *const kernels_avx2[], *const kernels_neon[], *const kernels_cuda[];
