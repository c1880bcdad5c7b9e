/* Makes communicators and registers buffers, with a clock running. */
#include "tests/bench/setup.h"

#include "tests/bench/report.h"
#include "tests/bench/team.h"
#include "tests/support/clock.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { CACHED_REPEATS = 101 };

struct cost {
    double seconds, bytes, threads;
};

static struct cost first_costs[MAX_LIBRARIES];

static double status_field(const char *key)
{
    FILE *file = fopen("/proc/self/status", "re");
    if (!file)
        team_fail("cannot read /proc/self/status");
    char line[256];
    double value = 0;
    while (fgets(line, sizeof(line), file))
        if (!strncmp(line, key, strlen(key)))
            value = strtod(line + strlen(key), NULL);
    fclose(file);
    return value;
}

static int ranks_on_this_device(void)
{
    static struct {
        char host[HOST_NAME_MAX + 4];
        int device;
    } mine, all[MAX_RANKS];
    gethostname(mine.host, sizeof(mine.host) - 1);
    mine.device = device_get();
    team_gather(&mine, sizeof(mine), all);
    int count = 0;
    for (int rank = 0; rank < team.size; rank++)
        count += all[rank].device == mine.device && !strcmp(all[rank].host, mine.host);
    return count;
}

/* Only differences mean anything. A GPU tells just what is free, so the ranks on it take equal shares, and
 * none of them moves on until all have looked. */
static double memory_in_use(void)
{
    size_t free_bytes = 0;
    int sharers = ranks_on_this_device();
    device_require(device_free_memory(&free_bytes));
    team_barrier();
    return device_backend() == DEVICE_HOST ? status_field("VmRSS:") * 1024 : -(double)free_bytes / sharers;
}

static struct cost connect_measure(const struct library *library, ncclComm_t *comm)
{
    double threads = status_field("Threads:"), bytes = memory_in_use(), start = clock_now();
    *comm = library_connect(library);
    timing_count_ranks(library, *comm);
    struct cost cost = {.seconds = team_combine(clock_now() - start)};
    cost.bytes = team_combine(memory_in_use() - bytes);
    cost.threads = team_combine(status_field("Threads:") - threads);
    return cost;
}

void setup_connect(void)
{
    for (int i = 0; i < options.library_count; i++) {
        team_step("creating a communicator of %s", libraries[i].name);
        library_enter(&libraries[i]);
        first_costs[i] = connect_measure(&libraries[i], &libraries[i].comm);
    }
}

void setup_disconnect(void)
{
    for (int i = 0; i < options.library_count; i++) {
        ncclComm_t comm = libraries[i].comm;
        team_step("destroying the communicator of %s", libraries[i].name);
        team_barrier();
        library_enter(&libraries[i]);
        libraries[i].comm = NULL;
        CALL(&libraries[i], ncclCommDestroy, comm);
    }
}

/* Memory and threads are the first repeat's, since later ones may reuse what that left behind. */
static struct cost second_measure(const struct library *library)
{
    struct cost first = {0};
    double seconds[MAX_REPEATS];
    for (int i = 0; i < options.repeats; i++) {
        ncclComm_t comm = NULL;
        struct cost cost = connect_measure(library, &comm);
        CALL(library, ncclCommDestroy, comm);
        seconds[i] = cost.seconds;
        first = i ? first : cost;
    }
    first.seconds = median(seconds, options.repeats);
    return first;
}

static void cost_enter(struct figure figures[3], int library, struct cost cost)
{
    figures[0].values[library] = cost.seconds * 1e3;
    figures[1].values[library] = cost.bytes / (1 << 20);
    figures[2].values[library] = cost.threads;
}

void setup_time_init(void)
{
    struct figure figures[] = {
        {.key = "first_ms", .label = "first communicator: init to first result (ms)"},
        {.key = "first_mib", .label = "first communicator: memory per rank (MiB)"},
        {.key = "first_threads", .label = "first communicator: threads added"},
        {.key = "second_ms", .label = "second communicator: init to first result (ms)"},
        {.key = "second_mib", .label = "second communicator: memory per rank (MiB)"},
        {.key = "second_threads", .label = "second communicator: threads added"},
    };
    for (int i = 0; i < options.library_count; i++) {
        team_step("creating a second communicator of %s", libraries[i].name);
        library_enter(&libraries[i]);
        cost_enter(figures, i, first_costs[i]);
        cost_enter(figures + 3, i, second_measure(&libraries[i]));
    }
    report_figures("init", figures, sizeof(figures) / sizeof(*figures));
}

static double register_time(const struct library *library, struct buffer *buffer)
{
    double start = clock_now();
    buffer_register(library, buffer);
    return clock_now() - start;
}

static double new_buffer_time(const struct library *library, enum memory memory)
{
    double seconds[MAX_REPEATS];
    for (int i = 0; i < options.repeats; i++) {
        struct buffer buffer = buffer_alloc(library, memory, options.registration_bytes);
        team_barrier();
        seconds[i] = team_combine(register_time(library, &buffer));
        buffer_free(library, &buffer);
    }
    return median(seconds, options.repeats);
}

static double cached_segment_time(const struct library *library)
{
    double seconds[CACHED_REPEATS];
    struct buffer held = buffer_alloc(library, MEMORY_REGISTERED, options.registration_bytes), again = held;
    buffer_register(library, &held);
    timing_count_ranks(library, library->comm);
    for (int i = 0; i < CACHED_REPEATS; i++) {
        seconds[i] = register_time(library, &again);
        buffer_deregister(library, &again);
    }
    double result = team_combine(median(seconds, CACHED_REPEATS));
    buffer_free(library, &held);
    return result;
}

void setup_time_registration(void)
{
    struct figure figures[] = {
        {.key = "size_mib", .label = "size (MiB)"},
        {.key = "cached_us", .label = "registering a cached segment again (us)"},
        {.key = "new_us", .label = "registering a new buffer (us)"},
        {.key = "window_us", .label = "registering a new window (us)"},
    };
    for (int i = 0; i < options.library_count; i++) {
        team_step("registering with %s", libraries[i].name);
        library_enter(&libraries[i]);
        figures[0].values[i] = (double)options.registration_bytes / (1 << 20);
        figures[1].values[i] = cached_segment_time(&libraries[i]) * 1e6;
        figures[2].values[i] = new_buffer_time(&libraries[i], MEMORY_REGISTERED) * 1e6;
        figures[3].values[i] = new_buffer_time(&libraries[i], MEMORY_WINDOW) * 1e6;
    }
    report_figures("register", figures, sizeof(figures) / sizeof(*figures));
}
