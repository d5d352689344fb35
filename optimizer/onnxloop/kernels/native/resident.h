// Values that stay on the device between kernels, while ONNX Runtime passes on an unwritten tensor of their shape.
#pragma once
#include "glue.h"

// How many kernel inputs read this input or output of a node, if its name says that nothing else does; otherwise 0.
OrtStatus *resident_readers(const OrtKernelInfo *info, bool is_input, int index, int *readers);

// `tensor` is the address on the host. `memory` is a block of `pool`, which the last reader releases.
// With no readers, or on failure, this only drops what a failed run left at that address, and returns false.
bool resident_put(const void *tensor, Pool *pool, void *memory, int readers);
void *resident_get(const void *tensor);
void resident_done(const void *tensor);
void resident_forget(const Pool *pool);
