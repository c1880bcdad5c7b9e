/* Opens a GPU runtime's shared library, and finds its functions. */
#pragma once

#include <stdbool.h>

struct library_symbol {
    const char *name;
    void *slot; /* a function pointer */
};

/*
 * A binding lists its functions once, for a struct named `api` and for the rows that fill it. Both expand the
 * name first, so a function gets the versioned symbol to which the runtime's header maps it.
 */
#define LIBRARY_TEXT(name) #name
#define LIBRARY_FIELD(name) __typeof__(name) *(name);
#define LIBRARY_ROW(name) {LIBRARY_TEXT(name), (void *)&api.name},

/* A runtime is the loaded library whose file name starts with `stem`, or else the first of `files` that
 * loads. The other fields are names of its functions, and may be NULL. */
struct gpu_library {
    const char *stem;
    const char *files[5];
    const char *init, *count, *forget;
};

extern const struct gpu_library library_hip, library_cuda;

bool library_is_loaded(const struct gpu_library *library);

/* The list ends with zeros. A failure is left in cause.h. */
bool library_bind(const struct gpu_library *library, const struct library_symbol *symbols);

enum gpu_presence { GPU_NO_RUNTIME, GPU_NO_DEVICE, GPU_RUNTIME_FAILS, GPU_PRESENT };

/* Needs no binding, so it works for a back end that was not built. `detail` is the number of devices, or the
 * runtime's error. */
enum gpu_presence library_find_gpus(const struct gpu_library *library, int *detail);
