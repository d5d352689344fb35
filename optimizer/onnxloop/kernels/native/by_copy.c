// CUDA kernels under the CPU provider, whose tensors are on the host: the glue copies them to the first card and back.
#include <stdlib.h>

#include "card.h"
#include "resident.h"

#define THREADS_OWN_STREAM ((void *)2)

static void *context; // the card's primary one, which stays for the life of the process
atomic_bool has_other_readers;

typedef struct {
    int use, readers;
    void *weight; // on the device
} Slot;

typedef struct {
    Pool tensors;
    atomic_bool has_weights;
    Slot slots[]; // the inputs, then the outputs
} State;

typedef struct {
    void *host, *device;
    int64_t bytes;
} Output;

typedef struct {
    Frame frame;
    State *state;
    void *(*host_output)(Call *call, int index, const int64_t *shape, int rank);
    Output *outputs;
    int64_t largest; // tensor
} Copies;

static const char *enter_context(void) { return message_of(driver.cuCtxPushCurrent_v2(context)); }
static void leave_context(void) { driver.cuCtxPopCurrent_v2(&(void *){NULL}); }

const char *start_copying(int kernel) {
    CHECK(card_obstacle(0, kernel));
    if (!context) CUDA(cuDevicePrimaryCtxRetain(&context, 0));
    CHECK(enter_context());
    const char *message = load_code();
    leave_context();
    return message;
}

static void *allocate_on_device(size_t bytes) {
    void *memory;
    return driver.cuMemAlloc_v2(&memory, bytes) ? NULL : memory;
}

static void free_on_device(void *memory) { driver.cuMemFree_v2(memory); }

static OrtStatus *create(Instance *instance, const OrtKernelInfo *info) {
    const Kernel *kernel = instance->kernel;
    const int inputs = kernel->input_count, count = inputs + kernel->output_count;
    State *state = instance->state = calloc(1, sizeof(State) + count * sizeof(Slot));
    if (!state) return out_of_memory();
    state->tensors = instance->pool = (Pool){.allocate = allocate_on_device, .free = free_on_device};
    int place = 0;
    while (kernels_cuda[place] != kernel) place++;
    for (int i = 0; i < count; i++)
        TRY(resident_readers(info, i < inputs, i < inputs ? i : i - inputs, &state->slots[i].readers));
    for (int i = 0; i < inputs; i++) {
        int is_constant; // a weight in a side file is an ordinary input to its kernel
        TRY(ort->KernelInfoGetConstantInput_tensor(info, i, &is_constant, &(const OrtValue *){NULL}));
        state->slots[i].use = cuda_uses[place][i] | (is_constant ? IS_WEIGHT : 0);
    }
    const char *message = enter_context();
    if (message) return ort->CreateStatus(ORT_FAIL, message);
    instance->constants = pool_acquire(&instance->pool, instance, kernel->constant_bytes);
    leave_context();
    return NULL;
}

static void destroy(Instance *instance) {
    State *state = instance->state;
    if (!state) return;
    resident_forget(&state->tensors);
    const bool entered = !enter_context();
    pool_destroy(&state->tensors);
    pool_destroy(&instance->pool);
    if (entered) leave_context();
    free(state);
}

// Another thread has another stream, so it must not get a block on which work is pending.
static void release(Frame *frame, void *memory) {}
static void settle(Frame *frame) { driver.cuStreamSynchronize(frame->call.stream); }

static void *tensor_memory(Copies *copies, const void *user, int64_t bytes) {
    if (bytes > copies->largest) copies->largest = bytes;
    return pool_acquire(&copies->state->tensors, user, bytes);
}

static const char *upload(Copies *copies, const void *user, int index, void **device) {
    const Call *call = &copies->frame.call;
    const int64_t bytes = bytes_of(&copies->frame.instance->kernel->inputs[index], call->shapes[index]);
    if (!*device && !(*device = tensor_memory(copies, user, bytes))) return "out of memory";
    return bytes ? message_of(driver.cuMemcpyHtoDAsync_v2(*device, call->inputs[index], bytes, call->stream)) : NULL;
}

static bool stays(const Slot *slot) { return slot->use & IS_WEIGHT && slot->use & READ_BY_RUN; }

static const char *upload_weights(Copies *copies) {
    State *state = copies->state;
    if (state->has_weights) return NULL;
    for (int i = 0; i < copies->frame.instance->kernel->input_count; i++)
        if (stays(&state->slots[i])) CHECK(upload(copies, state, i, &state->slots[i].weight));
    CUDA(cuStreamSynchronize(copies->frame.call.stream));
    state->has_weights = true;
    return NULL;
}

// What the device does not read stays where it is.
static const char *upload_inputs(Copies *copies, void **inputs) {
    Instance *instance = copies->frame.instance;
    const int wanted = READ_BY_RUN | (instance->ready ? 0 : READ_BY_SETUP);
    if (!copies->state->has_weights) {
        lock(&instance->setup_lock);
        const char *message = upload_weights(copies);
        unlock(&instance->setup_lock);
        CHECK(message);
    }
    for (int i = 0; i < instance->kernel->input_count; i++) {
        const Slot *slot = &copies->state->slots[i];
        const void *host = copies->frame.call.inputs[i];
        inputs[i] = !(slot->use & wanted) ? (void *)host : slot->readers ? resident_get(host) : slot->weight;
        if (!inputs[i]) CHECK(upload(copies, copies, i, &inputs[i]));
    }
    return NULL;
}

static void *output(Call *call, int index, const int64_t *shape, int rank) {
    Copies *copies = (Copies *)call;
    Output *made = &copies->outputs[index];
    if (!(made->host = copies->host_output(call, index, shape, rank))) return NULL;
    made->bytes = bytes_of(&copies->frame.instance->kernel->outputs[index], shape);
    return made->device ? made->device : (made->device = tensor_memory(copies, copies, made->bytes));
}

static const char *download_outputs(Copies *copies) {
    const Kernel *kernel = copies->frame.instance->kernel;
    const bool may_stay = !has_other_readers;
    for (int i = 0; i < kernel->output_count; i++) {
        const Output *made = &copies->outputs[i];
        const int readers = copies->state->slots[kernel->input_count + i].readers;
        if (!made->bytes) continue;
        if (readers && resident_put(made->host, &copies->state->tensors, made->device, readers * may_stay)) continue;
        CUDA(cuMemcpyDtoHAsync_v2(made->host, made->device, made->bytes, copies->frame.call.stream));
    }
    return NULL;
}

static const char *compute(Frame *frame) {
    const Kernel *kernel = frame->instance->kernel;
    State *state = frame->instance->state;
    void *inputs[kernel->input_count + 1];
    Output outputs[kernel->output_count + 1];
    for (int i = 0; i < kernel->output_count; i++) outputs[i] = (Output){NULL};
    Copies copies = {*frame, state, frame->call.output, outputs};
    Call *call = &copies.frame.call;
    call->stream = THREADS_OWN_STREAM;
    call->output = output;

    CHECK(enter_context());
    const char *message = upload_inputs(&copies, inputs);
    call->inputs = (const void *const *)inputs;
    if (!message) message = run_kernel(&copies.frame);
    if (!message) message = download_outputs(&copies);
    const char *late = message_of(driver.cuStreamSynchronize(call->stream));
    for (int i = 0; i < kernel->input_count; i++)
        if (state->slots[i].readers) resident_done(frame->call.inputs[i]);
    pool_release_all(&state->tensors, &copies);
    pool_trim(&state->tensors, copies.largest);
    leave_context();
    frame->status = copies.frame.status;
    return message ? message : late;
}

const Backend BY_COPY = {CPU_PROVIDER, create, destroy, acquire_from_pool, release, settle, compute};
