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

/*
 * Takes the library of the process whose file name starts with `stem`, else the first of `files` that loads.
 * Both lists end with zeros. A failure is left in fault.h.
 */
bool library_bind(const char *stem, const char *const *files, const struct library_symbol *symbols);
