#include "constants.h"

#include <stdlib.h>
#include <string.h>

#include "pool.h"

// It lies just before the constants.
typedef struct Header {
    struct Header *next;
    void *allocation;
    int64_t bytes, users;
} Header;

static Header *shared;
static Lock shared_lock;

void *constants_create(int64_t bytes) {
    char *allocation = calloc(1, sizeof(Header) + ALIGNMENT + (size_t)bytes + SPARE_BYTES);
    if (!allocation) return NULL;
    char *constants = allocation + sizeof(Header);
    constants += -(uintptr_t)constants % ALIGNMENT;
    ((Header *)constants)[-1] = (Header){NULL, allocation, bytes, 1};
    return constants;
}

void *constants_share(void *constants) {
    Header *own = (Header *)constants - 1, *same;
    lock(&shared_lock);
    for (same = shared; same; same = same->next)
        if (same->bytes == own->bytes && !memcmp(same + 1, constants, own->bytes)) break;
    if (same) same->users++;
    else own->next = shared, shared = own;
    unlock(&shared_lock);
    if (!same) return constants;
    free(own->allocation);
    return same + 1;
}

void constants_release(void *constants) {
    if (!constants) return;
    Header *own = (Header *)constants - 1, **link = &shared;
    lock(&shared_lock);
    const bool last = !--own->users;
    while (last && *link && *link != own) link = &(*link)->next;
    if (last && *link) *link = own->next;
    unlock(&shared_lock);
    if (last) free(own->allocation);
}
