/* Loads copies of a code object under the names of the collectives. */
#include "libclient/runtime/kernel_names.h"

#include <elf.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "libclient/runtime/calls.h"

enum { LABEL_BYTES = sizeof ANY_COLLECTIVE - 1 };

void kernel_label_write(char *bytes, size_t size, enum kernel_label label)
{
    /* Names keep their length, so that nothing in the object moves. */
    static const char texts[KERNEL_LABELS][LABEL_BYTES + 1] = {
        [LABEL_SEND_RECV] = "SendRecv_____",  [LABEL_ALL_REDUCE] = "AllReduce____",
        [LABEL_ALL_GATHER] = "AllGather____", [LABEL_REDUCE_SCATTER] = "ReduceScatter",
        [LABEL_BROADCAST] = "Broadcast____",  [LABEL_REDUCE] = "Reduce_______",
        [LABEL_ALL_TO_ALL] = "AlltoAll_____",
    };

    for (char *at = bytes; (at = memmem(at, (size_t)(bytes + size - at), ANY_COLLECTIVE, LABEL_BYTES));)
        memcpy(at, texts[label], LABEL_BYTES);
}

/* Returns 0 unless an object starts there. One of its two tables of headers ends it. */
static size_t object_size(const char *object, const char *end)
{
    Elf64_Ehdr header;

    if ((size_t)(end - object) < sizeof header)
        return 0;
    memcpy(&header, object, sizeof header);
    size_t size = MAX(header.e_shoff + (size_t)header.e_shnum * header.e_shentsize,
                      header.e_phoff + (size_t)header.e_phnum * header.e_phentsize);
    return header.e_ehsize == sizeof header && size <= (size_t)(end - object) ? size : 0;
}

static bool copy_load(const char *object, size_t size, enum kernel_label label, void **module)
{
    char *copy = malloc(size);

    if (!copy)
        return cause_from_errno("malloc");
    kernel_label_write(memcpy(copy, object, size), size, label);
    void *made;
    bool loaded = gpu_calls->module_load(copy, &made);
    if (loaded)
        *module = made;
    if (!loaded || !gpu_calls->module_keeps_image)
        free(copy);
    return loaded; /* NOLINT(clang-analyzer-unix.Malloc): the module has the copy, for good */
}

/* A HIP image is one object. A CUDA image has one for each architecture, of which the driver takes one. */
static bool object_choose(const struct gpu_image *image, struct labelled_modules *loaded)
{
    const char *end = image->end;

    for (const char *at = image->data; (at = memmem(at, (size_t)(end - at), ELFMAG, SELFMAG)); at++) {
        size_t size = object_size(at, end);
        if (size && copy_load(at, size, 0, loaded->modules)) {
            loaded->object = at;
            loaded->size = size;
            return true;
        }
    }
    return loaded->are_missing = !*image->arch;
}

bool labelled_modules_load(const struct gpu_image *image, struct labelled_modules *loaded)
{
    if (!loaded->object && !loaded->are_missing && !object_choose(image, loaded))
        return false;
    for (enum kernel_label label = 0; loaded->object && label < KERNEL_LABELS; label++)
        if (!loaded->modules[label] &&
            !copy_load(loaded->object, loaded->size, label, &loaded->modules[label]))
            return false;
    return true;
}
