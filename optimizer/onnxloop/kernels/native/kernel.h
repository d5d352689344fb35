// What a generated kernel and its caller agree on. The caller is ONNX Runtime's glue, or any other program.
#pragma once
#include <stddef.h>
#include <stdint.h>

typedef struct Call Call;
typedef void Task(void *arguments, size_t index);

struct Call {
    const void *const *inputs;    // dense, in row-major order
    const int64_t *const *shapes; // of the inputs, whose ranks the caller has checked
    void *constants;              // `constant_bytes` that `setup` fills and `run` only reads, aligned to 64
    int64_t capacity;             // bytes for the rows of loops with an early exit; one step always fits
    void *stream;                 // CUDA kernels only

    // NULL on failure; an empty output is not NULL. Asking again with the same shape gives the same memory.
    void *(*output)(Call *call, int index, const int64_t *shape, int rank);
    // Working memory, aligned to 64, NULL on failure. Tasks may use these two at the same time.
    // For a CUDA kernel it is on the device, and work already on `stream` may still use it after its release.
    void *(*acquire)(Call *call, int64_t bytes);
    void (*release)(Call *call, void *memory);
    // Runs `task` once for each index below `count`, on as many threads as there are, and waits.
    void (*parallel)(Call *call, Task *task, void *arguments, size_t count);
};

// NULL on success, else a message that lives for ever.
typedef const char *Entry(Call *call);

// The message that asks the caller to run the kernel again with a larger capacity. Only its first byte counts.
#define NEEDS_CAPACITY "+"

typedef struct {
    int type;    // TensorProto.DataType
    int rank;
    int on_host; // a CUDA kernel wants it there, as it does a size that it reads before it launches
} Operand;

typedef struct {
    const char *name;
    int input_count, output_count;
    const Operand *inputs, *outputs;
    int64_t constant_bytes;
    Entry *setup; // once, before the first run; reads only the inputs that are constants of the model
    Entry *run;
} Kernel;
