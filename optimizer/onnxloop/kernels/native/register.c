// The library's entry point: chooses the kernels that this machine can run, and registers them.
#include <stdlib.h>
#include <string.h>

#include "glue.h"

const OrtApi *ort;
bool has_shape_reference;

#ifdef __x86_64__
#include <cpuid.h>

// Whether the CPU has these features of leaf 7 beside FMA and F16C, and the system saves these registers.
static bool has_features(unsigned features, unsigned registers) {
    const unsigned basic = bit_AVX | bit_FMA | bit_F16C | bit_OSXSAVE;
    unsigned a, b, c, d;
    if (!__get_cpuid(1, &a, &b, &c, &d) || (c & basic) != basic) return false;
    if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || (b & features) != features) return false;
    __asm__ volatile("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
    return (a & registers) == registers;
}

#define AVX2_FEATURES (bit_AVX2 | bit_BMI | bit_BMI2)
static inline bool runs_avx2(void) { return has_features(AVX2_FEATURES, 0x06); }
static inline bool runs_avx512(void) {
    return has_features(AVX2_FEATURES | bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL, 0xe6);
}
#else
static inline bool runs_neon(void) { return true; }
#endif

typedef struct {
    const char *name;
    bool (*runs)(void);
    const Kernel *const *kernels; // NULL if this library lacks the variant
    OrtCustomOpDomain *domain;    // made once, and shared by all sessions
    Operator *operators;
} Variant;

#ifndef WITH_avx512
#define kernels_avx512 NULL
#endif
#ifndef WITH_avx2
#define kernels_avx2 NULL
#endif

// Widest first.
static Variant variants[] = {
#ifdef __x86_64__
    {.name = "avx512", .runs = runs_avx512, .kernels = kernels_avx512},
    {.name = "avx2", .runs = runs_avx2, .kernels = kernels_avx2},
#else
    {.name = "neon", .runs = runs_neon, .kernels = kernels_neon},
#endif
    {.name = NULL},
};

// ONNXLOOP_VARIANT names the widest variant allowed; a name that is none of them allows none.
static Variant *choose_variant(void) {
    const char *limit = getenv("ONNXLOOP_VARIANT");
    Variant *variant = variants;
    while (limit && *limit && variant->name && strcmp(variant->name, limit)) variant++;
    while (variant->name && !(variant->kernels && variant->runs())) variant++;
    return variant->name ? variant : NULL;
}

static void drop_domain(Variant *variant) {
    if (variant->domain) ort->ReleaseCustomOpDomain(variant->domain);
    free(variant->operators);
    variant->domain = NULL;
    variant->operators = NULL;
}

static OrtStatus *make_domain(Variant *variant) {
    size_t count = 0;
    while (variant->kernels[count]) count++;
    if (!(variant->operators = calloc(2 * count + 1, sizeof(Operator)))) return out_of_memory();
    TRY(ort->CreateCustomOpDomain("onnxloop", &variant->domain));
    Operator *next = variant->operators;
    for (size_t i = 0; i < count; i++) {
#ifdef WITH_cuda
        *next = make_operator(kernels_cuda[i], &ON_CUDA_PROVIDER);
        TRY(ort->CustomOpDomain_Add(variant->domain, &next++->base));
        if (!strcmp(ON_CUDA_PROVIDER.provider, ON_CPU.provider)) continue;
#endif
        *next = make_operator(variant->kernels[i], &ON_CPU);
        TRY(ort->CustomOpDomain_Add(variant->domain, &next++->base));
    }
    return NULL;
}

// ONNX Runtime unloads the library with the last session that uses it, and may load it again later.
__attribute__((destructor)) static void unload(void) {
    for (Variant *variant = variants; variant->name; variant++) drop_domain(variant);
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
    Variant *variant = choose_variant();
    if (pass_to_successor(options, &status) || !variant) return status;
    lock(&registering);
    if (!variant->domain && (status = make_domain(variant))) drop_domain(variant);
    unlock(&registering);
    return status ? status : ort->AddCustomOpDomain(options, variant->domain);
}
