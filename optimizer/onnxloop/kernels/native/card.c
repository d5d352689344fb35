#include "card.h"

#include <stdatomic.h>

#include "lock.h"

#ifdef _WIN32
__declspec(dllimport) void *LoadLibraryA(const char *);
__declspec(dllimport) void *GetProcAddress(void *, const char *);
#define open_driver() LoadLibraryA("nvcuda.dll")
#define dlsym GetProcAddress
#else
#include <dlfcn.h>
#ifndef CUDA_DRIVER
#define CUDA_DRIVER "libcuda.so.1"
#endif
#define open_driver() dlopen(CUDA_DRIVER, RTLD_NOW)
#endif

enum { PROCESSOR_COUNT = 16, CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76, COOPERATES = 95, SHARED_BYTES = 97 };
enum { OLDEST_DRIVER = 13000, MOST_SHARED_BYTES = 96 * 1024 };

struct Driver driver;

const char *message_of(int status) {
    const char *message = NULL;
    if (status) driver.cuGetErrorString(status, &message);
    return message || !status ? message : "the CUDA driver failed";
}

static const char *start_driver(void) {
    int count = 0;
    void *library = open_driver();
    if (!library) return "the CUDA driver is not installed";
#define RESOLVE(name, ...) if (!(driver.name = dlsym(library, #name))) return "the CUDA driver lacks " #name;
    DRIVER(RESOLVE)
    CUDA(cuInit(0));
    CUDA(cuDeviceGetCount(&count));
    return count ? NULL : "the CUDA driver finds no GPU";
}

const char *reach_driver(void) {
    static Lock starting;
    static atomic_bool started;
    if (started) return NULL;
    lock(&starting);
    const char *message = started ? NULL : start_driver();
    started = !message;
    unlock(&starting);
    return message;
}

static bool runs_on(const Image *image, int capability) {
    return image->capability <= capability && (image->is_ptx || image->capability / 10 == capability / 10);
}

const char *describe_card(int device, Card *card) {
    int version, major, minor;
    CHECK(reach_driver());
    CUDA(cuDriverGetVersion(&version));
    if (version < OLDEST_DRIVER) return "the CUDA kernels need driver 580 or later";
    CUDA(cuDeviceGetAttribute(&major, CAPABILITY_MAJOR, device));
    CUDA(cuDeviceGetAttribute(&minor, CAPABILITY_MINOR, device));
    CUDA(cuDeviceGetAttribute(&card->processors, PROCESSOR_COUNT, device));
    CUDA(cuDeviceGetAttribute(&card->shared_bytes, SHARED_BYTES, device));
    CUDA(cuDeviceGetAttribute(&card->cooperates, COOPERATES, device));
    if (card->shared_bytes > MOST_SHARED_BYTES) card->shared_bytes = MOST_SHARED_BYTES; // the rest is its cache
    card->capability = 10 * major + minor;
    for (card->image = cuda_images; card->image->bytes; card->image++)
        if (runs_on(card->image, card->capability)) return NULL;
    return "the CUDA kernels need a card of compute capability 7.5 or later";
}

// A multiprocessor is only sure to hold one block at a time.
const char *card_obstacle(int device, int kernel) {
    Card card;
    CHECK(describe_card(device, &card));
    for (const Function *function = cuda_functions; function->name; function++) {
        if (function->kernel != kernel) continue;
        if (function->group != 1 && !card.cooperates) return "this card has no cooperative launches";
        if (function->group > card.processors) return "this card has too few multiprocessors";
        if (function->shared_bytes > card.shared_bytes) return "this card has too little shared memory";
    }
    return NULL;
}
