/* Opens the libraries, keeps their settings apart, and makes their communicators and buffers. */
#include "tests/bench/library.h"

#include "tests/bench/team.h"
#include "tests/support/device.h"

#include <dlfcn.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct library libraries[MAX_LIBRARIES];

static struct library *_Atomic entered;
static char *hidden_values[MAX_LIBRARY_SETTINGS]; /* what the entered library's settings replaced */

void library_check(const struct library *library, const char *function, ncclResult_t result)
{
    team_halt_if_failed();
    if (result == ncclSuccess)
        return;
    const char *cause = library->ncclGetLastError ? library->ncclGetLastError(NULL) : "";
    team_fail("%s of %s: %s%s%s", function, library->name,
              library->ncclGetErrorString ? library->ncclGetErrorString(result) : "failed",
              *cause ? ": " : "", cause);
}

void library_lacks(const struct library *library, const char *function)
{
    team_fail("%s has no %s", library->path, function);
}

static void settings_withdraw(const struct library_choice *choice)
{
    for (int i = choice->setting_count - 1; i >= 0; i--) {
        if (hidden_values[i])
            setenv(choice->settings[i].name, hidden_values[i], 1);
        else
            unsetenv(choice->settings[i].name);
        free(hidden_values[i]);
    }
}

static void settings_apply(const struct library_choice *choice)
{
    for (int i = 0; i < choice->setting_count; i++) {
        const char *value = getenv(choice->settings[i].name);
        hidden_values[i] = value ? strdup(value) : NULL;
        setenv(choice->settings[i].name, choice->settings[i].value, 1);
    }
}

/* NCCL reads each setting when it first needs it, so setting them around init would not do. */
void library_enter(struct library *library)
{
    if (library == entered)
        return;
    if (entered)
        settings_withdraw(entered->choice);
    settings_apply(library->choice);
    entered = library;
}

static void path_beside_program(char *path, const char *name)
{
    char program[PATH_MAX] = "";
    if (readlink("/proc/self/exe", program, sizeof(program) - 1) < 0)
        team_fail("cannot read /proc/self/exe");
    snprintf(path, PATH_MAX, "%s/lib/%s", dirname(dirname(program)), name);
}

/* The name is the file's, without "lib" and from the first dot on, and numbered if it is taken. */
static void library_locate(struct library *library)
{
    if (!library->choice->path)
        path_beside_program(library->path, "libferry.so.1");
    else if (options_name_mpi(library->choice))
        path_beside_program(library->path, "ferry-bench/mpi.so");
    else
        snprintf(library->path, sizeof(library->path), "%s", library->choice->path);
    const char *slash = strrchr(library->path, '/'), *file = slash ? slash + 1 : library->path;
    file += strncmp(file, "lib", 3) ? 0 : 3;
    char *end = library->name;
    for (; end < library->name + 16 && *file > ' ' && *file < 0x7f && *file != '.'; file++)
        *end++ = *file;
    for (const struct library *other = libraries; other < library; other++)
        if (!strcmp(other->name, library->name))
            snprintf(end, 16, "#%d", (int)(library - libraries));
}

static void library_open(struct library *library)
{
    library_locate(library);
    team_step("loading %s", library->name);
    library_enter(library);
    if (options_name_mpi(library->choice) && access(library->path, F_OK))
        team_fail("there is no %s; install Open MPI with its mpicc, and run make", library->path);
    library->handle = dlopen(library->path, RTLD_NOW | RTLD_LOCAL);
    if (!library->handle)
        team_fail("%s", dlerror());
    for (const struct library *other = libraries; other < library; other++)
        if (other->handle == library->handle)
            team_fail("%s is loaded already; to compare a library with itself, copy its file", library->path);
#define LIBRARY_BIND(function)                                                                               \
    library->function = (__typeof__(library->function))dlsym(library->handle, #function);
    LIBRARY_CALLS(LIBRARY_BIND)
    LIBRARY_BIND(adapter_reduces)
#undef LIBRARY_BIND
    CALL(library, ncclGetVersion, &library->version);
}

void libraries_open(void)
{
    for (int i = 0; i < options.library_count; i++) {
        libraries[i].choice = &options.libraries[i];
        library_open(&libraries[i]);
    }
}

ncclComm_t library_connect(const struct library *library)
{
    ncclUniqueId id = {0};
    ncclComm_t comm = NULL;
    if (team.rank == 0)
        CALL(library, ncclGetUniqueId, &id);
    team_broadcast(&id, sizeof(id));
    CALL(library, ncclCommInitRank, &comm, team.size, id, team.rank);
    return comm;
}

void libraries_abort(void)
{
    const struct library *library = entered;
    if (library && library->comm && library->ncclCommAbort)
        library->ncclCommAbort(library->comm);
}

struct buffer buffer_alloc(const struct library *library, enum memory memory, size_t size)
{
    struct buffer buffer = {.memory = memory, .size = size};
    if (memory != MEMORY_PLAIN)
        CALL(library, ncclMemAlloc, &buffer.data, size);
    else if (!device_alloc(size, &buffer.data))
        team_fail("cannot allocate %zu bytes: %s", size, device_error());
    device_require(device_memset(buffer.data, 0, size));
    return buffer;
}

void buffer_register(const struct library *library, struct buffer *buffer)
{
    if (buffer->memory == MEMORY_REGISTERED)
        CALL(library, ncclCommRegister, library->comm, buffer->data, buffer->size, &buffer->registration);
    if (buffer->memory != MEMORY_WINDOW)
        return;
    CALL(library, ncclCommWindowRegister, library->comm, buffer->data, buffer->size, &buffer->window,
         NCCL_WIN_COLL_SYMMETRIC);
    if (!buffer->window)
        team_fail("%s made no window; NCCL_DEBUG=INFO may say why", library->name);
}

void buffer_deregister(const struct library *library, struct buffer *buffer)
{
    if (buffer->registration)
        CALL(library, ncclCommDeregister, library->comm, buffer->registration);
    if (buffer->window)
        CALL(library, ncclCommWindowDeregister, library->comm, buffer->window);
    buffer->registration = NULL;
    buffer->window = NULL;
}

void buffer_free(const struct library *library, struct buffer *buffer)
{
    buffer_deregister(library, buffer);
    if (buffer->memory == MEMORY_PLAIN)
        device_free(buffer->data);
    else
        CALL(library, ncclMemFree, buffer->data);
    buffer->data = NULL;
}
