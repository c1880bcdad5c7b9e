/* NCCL_GIN_ENABLE and NCCL_GIN_TYPE, and what a job pays for one-sided calls that it does not make. */
#include "tests/gin/gin.h"

#include <stdio.h>
#include <string.h>

TestSuite(settings, .timeout = TEST_SECONDS);

struct choice {
    const char *name, *value;
    bool is_off;
    int nodes;
};

static void table_check(const struct choice *choice)
{
    void *instance;
    int devices = -1;

    CHECK_NCCL(GIN->devices(&devices));
    CHECK_EQ(devices, !choice->is_off);
    if (choice->is_off)
        CHECK_REFUSED(GIN->init(&instance, 0, NULL), ncclInvalidUsage, choice->name);
    else
        CHECK_NCCL(GIN->init(&instance, 0, NULL));
}

/* Only rank 1 has the setting. Within a node, one-sided calls need no GIN if there is peer access. */
static void choosing(struct rank *rank)
{
    const struct choice *choice = rank->argument;

    if (rank->index == 1) {
        setenv(choice->name, choice->value, 1);
        table_check(choice);
    }
    struct context context = context_open(rank);
    struct area area = window_area(&context, MEMORY_LIBRARY, 4 * KIB, (uint64_t)rank->index);
    int peer = 1 - rank->index;
    if (choice->is_off &&
        (choice->nodes > 1 || (device_backend() != DEVICE_HOST && getenv("NCCL_P2P_DISABLE")))) {
        CHECK_REFUSED(window_put(&context, &area, 0, 8, peer, &area, 8), ncclInvalidUsage, "rank 1");
        CHECK_REFUSED(signal_send(&context, peer), ncclInvalidUsage, choice->name);
        CHECK_REFUSED(signals_await(&context, peer, 1), ncclInvalidUsage, choice->name);
    } else {
        CHECK_NCCL(window_put(&context, &area, 0, 8, peer, &area, 8));
        CHECK_NCCL(signals_await(&context, peer, 1));
        area_expect(&area, 8, (uint64_t)peer, 0, 8);
    }
    CHECK_NCCL(
        ncclBroadcast(area.base + KIB, area.base + KIB, KIB, ncclUint8, 1, context.comm, context.stream));
    area_expect(&area, KIB, 1, KIB, KIB);
    window_retire(&context, &area);
    context_close(&context);
}

static void choice_run(int nodes, const char *name, const char *value, bool is_off)
{
    job_finish(placed_start(nodes, 2, choosing, &(struct choice){name, value, is_off, nodes}));
}

TEST_PLACED(settings, gin_can_be_turned_off, choice_run, "NCCL_GIN_ENABLE", "0", true)
TEST_PLACED(settings, the_proxy_type_is_accepted, choice_run, "NCCL_GIN_TYPE", "2", false)

Test(settings, network_another_type_turns_gin_off)
{
    choice_run(2, "NCCL_GIN_TYPE", "3", true);
}

static bool process_maps(const char *name)
{
    FILE *maps = fopen("/proc/self/maps", "r");
    char line[512];
    bool found = false;

    CHECK(maps);
    while (!found && fgets(line, sizeof line, maps))
        found = strstr(line, name);
    fclose(maps);
    return found;
}

/* The queue is made by the first call that needs it. */
static void frugal(struct context *context)
{
    struct area area = window_area(context, MEMORY_LIBRARY, 4 * KIB, 0);
    bool relays = device_backend() != DEVICE_HOST && getenv("NCCL_P2P_DISABLE");

    CHECK(!process_maps("ferry-queue") && !process_maps("ferry-signals"));
    CHECK_NCCL(window_put(context, &area, 0, 8, (context->index + 1) % context->count, &area, 8));
    area_expect(&area, 8, 0, 0, 8);
    CHECK_EQ(process_maps("ferry-queue"), relays);
    CHECK_EQ(process_maps("ferry-bounce"), relays);
    window_retire(context, &area);
}

Test(settings, local_calls_need_no_network)
{
    comm_run(1, frugal);
}
