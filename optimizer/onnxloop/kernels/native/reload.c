// While a library is loaded, `dlopen` answers its path with that same library, even if the file has been replaced.
#define _GNU_SOURCE
#include "glue.h"

#ifdef _WIN32
bool pass_to_successor(OrtSessionOptions *options, OrtStatus **status) { return false; }
#else
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

enum { INODE_BITS = 64 };

static const char *path;
static struct stat loaded;

__attribute__((constructor)) static void remember_file(void) {
    Dl_info library;
    if (dladdr(&path, &library) && !stat(library.dli_fname, &loaded)) path = library.dli_fname;
}

// The new file gets a path that no loaded library has: its inode, spelled in "/" and "/.", precedes the last slash.
bool pass_to_successor(OrtSessionOptions *options, OrtStatus **status) {
    struct stat now;
    const char *name = path ? strrchr(path, '/') : NULL;
    if (!name || stat(path, &now) || (now.st_dev == loaded.st_dev && now.st_ino == loaded.st_ino)) return false;
    char alias[strlen(path) + 2 * INODE_BITS + 1];
    char *end = alias + sprintf(alias, "%.*s", (int)(name - path), path);
    for (uint64_t bits = now.st_ino; bits; bits /= 2) end += sprintf(end, bits % 2 ? "/." : "/");
    strcpy(end, name);
    *status = ort->RegisterCustomOpsLibrary_V2(options, alias);
    return true;
}
#endif
