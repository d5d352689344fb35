#include "resident.h"

#include <stdlib.h>
#include <string.h>

#define MARK "onnxloop.resident." // then the number of readers; see cuda/operands.py

typedef struct Resident {
    struct Resident *next;
    const void *tensor;
    Pool *pool;
    void *memory;
    int readers;
} Resident;

static Lock table;
static Resident *residents;

// ONNX Runtime may put a prefix before a name, when it inlines a branch.
OrtStatus *resident_readers(const OrtKernelInfo *info, bool is_input, int index, int *readers) {
    __auto_type get = is_input ? ort->KernelInfo_GetInputName : ort->KernelInfo_GetOutputName;
    size_t size = 0;
    TRY(get(info, index, NULL, &size));
    char *name = malloc(size);
    if (!name) return out_of_memory();
    OrtStatus *status = get(info, index, name, &size);
    const char *mark = status ? NULL : strstr(name, MARK);
    *readers = mark ? atoi(mark + strlen(MARK)) : 0;
    free(name);
    return status;
}

static Resident **find(const void *tensor) {
    Resident **link = &residents;
    while (*link && (*link)->tensor != tensor) link = &(*link)->next;
    return link;
}

static void drop(Resident **link) {
    Resident *resident = *link;
    *link = resident->next;
    pool_release(resident->pool, resident->memory);
    free(resident);
}

bool resident_put(const void *tensor, Pool *pool, void *memory, int readers) {
    Resident *resident = readers > 0 ? malloc(sizeof *resident) : NULL;
    lock(&table);
    if (*find(tensor)) drop(find(tensor));
    if (resident) {
        *resident = (Resident){residents, tensor, pool, memory, readers};
        residents = resident;
        pool_hand_over(pool, memory, resident);
    }
    unlock(&table);
    return resident;
}

void *resident_get(const void *tensor) {
    lock(&table);
    Resident *resident = *find(tensor);
    void *memory = resident ? resident->memory : NULL;
    unlock(&table);
    return memory;
}

void resident_done(const void *tensor) {
    lock(&table);
    Resident **link = find(tensor);
    if (*link && !--(*link)->readers) drop(link);
    unlock(&table);
}

void resident_forget(const Pool *pool) {
    lock(&table);
    for (Resident **link = &residents; *link;) {
        if ((*link)->pool == pool) drop(link);
        else link = &(*link)->next;
    }
    unlock(&table);
}
