// The library's entry point: registers each kernel for the places where it can run.
#include <stdlib.h>
#include <string.h>

#include "glue.h"
#ifdef WITH_cuda
#include "card.h"
#endif

#define SETTING "onnxloop.device"

const OrtApi *ort;
bool has_shape_reference;

typedef enum { UNSET, CPU, GPU } Device;

// Made once, and shared by all sessions.
typedef struct Domain {
    struct Domain *next;
    const Kernel *const *kernels; // for the CPU
    Device device;
    OrtCustomOpDomain *handle;
    int count;
    Operator operators[];
} Domain;

static Domain *domains;

static OrtStatus *add(Domain *domain, const Kernel *kernel, const Backend *backend, const char *obstacle) {
    Operator *operator = &domain->operators[domain->count++];
    *operator = make_operator(kernel, backend, obstacle);
    return ort->CustomOpDomain_Add(domain->handle, &operator->base);
}

#ifdef WITH_cuda
// A kernel that a card cannot run is not offered to it, so ONNX Runtime takes the one for the CPU.
static OrtStatus *add_kernel(Domain *domain, int index) {
    const char *obstacle = NULL;
    const bool one_provider = !strcmp(ON_CUDA_PROVIDER.provider, CPU_PROVIDER); // only in the tests
    if (domain->device != CPU && !(one_provider && domain->device == GPU) && !reach_driver()) {
        if (!(obstacle = provider_obstacle(index))) TRY(add(domain, kernels_cuda[index], &ON_CUDA_PROVIDER, NULL));
        if (!obstacle && one_provider) return NULL;
    }
    if (domain->device == GPU) {
        obstacle = start_copying(index);
        if (obstacle) has_other_readers = true;
        if (!obstacle) return add(domain, kernels_cuda[index], &BY_COPY, NULL);
    }
    return add(domain, domain->kernels[index], &ON_CPU, obstacle);
}
#else
static OrtStatus *add_kernel(Domain *domain, int index) {
    const char *obstacle = domain->device == GPU ? "the library was compiled without --device cuda" : NULL;
    return add(domain, domain->kernels[index], &ON_CPU, obstacle);
}
#endif

static void drop(Domain *domain) {
    if (domain->handle) ort->ReleaseCustomOpDomain(domain->handle);
    free(domain);
}

static OrtStatus *find_domain(const Kernel *const *kernels, Device device, Domain **found) {
    for (*found = domains; *found; *found = (*found)->next)
        if ((*found)->kernels == kernels && (*found)->device == device) return NULL;
    int count = 0;
    while (kernels[count]) count++;
    Domain *domain = malloc(sizeof(Domain) + 2 * count * sizeof(Operator));
    if (!domain) return out_of_memory();
    *domain = (Domain){domains, kernels, device};
    OrtStatus *status = ort->CreateCustomOpDomain("onnxloop", &domain->handle);
    for (int i = 0; i < count && !status; i++) status = add_kernel(domain, i);
    if (status) drop(domain);
    else *found = domains = domain;
    return status;
}

// ONNX Runtime unloads the library with the last session that uses it, and may load it again later.
__attribute__((destructor)) static void unload(void) {
    for (Domain *next; domains; domains = next) {
        next = domains->next;
        drop(domains);
    }
}

static OrtStatus *read_setting(const OrtSessionOptions *options, Device *device) {
    int is_set;
    char value[8];
    TRY(ort->HasSessionConfigEntry(options, SETTING, &is_set));
    *device = UNSET;
    if (!is_set) return NULL;
    OrtStatus *too_long = ort->GetSessionConfigEntry(options, SETTING, value, &(size_t){sizeof value});
    if (too_long) ort->ReleaseStatus(too_long);
    else *device = !strcmp(value, "cpu") ? CPU : !strcmp(value, "cuda") ? GPU : UNSET;
    return *device ? NULL : ort->CreateStatus(ORT_INVALID_ARGUMENT, "the setting " SETTING " must be cpu or cuda");
}

// The API version is the release's minor number. Asking for one that is too new would print a complaint.
static int api_version(const OrtApiBase *base) {
    const char *dot = strchr(base->GetVersionString(), '.');
    return dot ? atoi(dot + 1) : 0;
}

// Where nothing is registered, the model's own functions run instead.
EXPORT OrtStatus *RegisterCustomOps(OrtSessionOptions *options, const OrtApiBase *base) {
    static Lock registering;
    bool lends_shapes = api_version(base) >= SHAPE_REFERENCE_API;
    const OrtApi *api = base->GetApi(lends_shapes ? SHAPE_REFERENCE_API : OLDEST_API);
    if (!api) return NULL;
    lock(&registering);
    if (!ort) {
        ort = api;
        has_shape_reference = lends_shapes;
    }
    unlock(&registering);
    OrtStatus *status = NULL;
    const Kernel *const *kernels = cpu_kernels();
    if (pass_to_successor(options, &status) || !kernels) return status;
    Device device;
    Domain *domain;
    TRY(read_setting(options, &device));
    lock(&registering);
    status = find_domain(kernels, device, &domain);
    unlock(&registering);
    return status ? status : ort->AddCustomOpDomain(options, domain->handle);
}
