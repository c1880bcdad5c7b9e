/* HIP launches a graph quickly only if it is one chain. */
#include "tests/amd/amd.h"

#include <dlfcn.h>

TestSuite(graphs, .timeout = TEST_SECONDS);

enum { CALLS = 4, MAX_NODES = 64 };

static const struct test_case small = {ALL_REDUCE, ncclFloat32, .count = 7};

static void *hip_function(const char *name)
{
    return dlsym(dlopen("libamdhip64.so.7", RTLD_NOW | RTLD_NOLOAD), name);
}

/* The graph that the stream is capturing, and the node that ends the stream. */
static void *capture_read(void *stream, void **tail)
{
    int (*read)(void *, int *, void *, void **, void ***, size_t *) =
        hip_function("hipStreamGetCaptureInfo_v2");
    void *graph, **nodes;

    CHECK_EQ(read(stream, &(int){0}, NULL, &graph, &nodes, &(size_t){0}), 0);
    *tail = nodes[0];
    return graph;
}

/* Returns how many there are, and gives the first. */
static size_t dependencies_count(void *node, void **first)
{
    int (*list)(void *, void **, size_t *) = hip_function("hipGraphNodeGetDependencies");
    void *nodes[MAX_NODES] = {0};
    size_t count = MAX_NODES;

    CHECK_EQ(list(node, nodes, &count), 0);
    *first = nodes[0];
    return count;
}

/* Whether going back from `node` by single dependencies reaches `earlier`. Counts the nodes on the way. */
static bool chain_reaches(void *node, void *earlier, size_t *length)
{
    for (*length = 0; node && node != earlier; ++*length)
        if (dependencies_count(node, &node) > 1)
            return false;
    return node == earlier;
}

static void replays_check(struct context *context, struct trial *trials[CALLS])
{
    struct device_graph *graph;

    CHECK_DEVICE(device_capture_end(context->stream, &graph));
    for (int replay = 0; replay < 2; replay++) {
        for (int call = 0; call < CALLS; call++)
            trial_reload(trials[call]);
        CHECK_DEVICE(device_graph_launch(graph, context->stream));
        for (int call = 0; call < CALLS; call++)
            trial_verify(trials[call]);
    }
    device_graph_free(graph);
    for (int call = 0; call < CALLS; call++)
        trial_close(trials[call]);
}

/* Two communicators take turns between the application's own nodes. */
static void chain_check(struct context *context)
{
    int (*nodes_list)(void *, void **, size_t *) = hip_function("hipGraphGetNodes");
    struct context other = context_split(context, 0, 0);
    void *memory = context_take(context, 64), *tail;
    struct trial *trials[CALLS];
    size_t nodes, length;

    device_stream_free(other.stream);
    other.stream = context->stream;
    for (int call = 0; call < CALLS; call++)
        trials[call] = trial_open(call == 1 ? &other : context, &small);
    CHECK_DEVICE(device_capture_begin(context->stream));
    for (int call = 0; call < CALLS; call++) {
        CHECK_DEVICE(call == CALLS - 1 || device_memset_async(memory, call, 64, context->stream));
        trial_enqueue(trials[call]);
    }
    CHECK_DEVICE(device_memset_async(memory, 0, 64, context->stream));
    CHECK_EQ(nodes_list(capture_read(context->stream, &tail), NULL, &nodes), 0);
    CHECK(chain_reaches(tail, NULL, &length));
    CHECK_EQ(length, nodes);
    /* Each communicator adds a wait, a record and an empty kernel, however many calls it has. */
    CHECK_EQ(nodes, 2 * CALLS + 2 * 3);
    replays_check(context, trials);
    other.stream = NULL;
    context_close(&other);
}

Test(graphs, that_capture_one_stream_are_one_chain)
{
    hip_shim_use("6.3");
    ranks_run(2, chain_check);
}

/* As a framework that prefetches: it captures several calls, and only then waits for the first. */
static void overlap_check(struct context *context)
{
    void *memory = context_take(context, 64), *side, *event, *first = NULL, *waiter, *awaited;
    struct trial *trials[CALLS];

    CHECK_DEVICE(device_stream_create(&side) && device_event_create(&event));
    for (int call = 0; call < CALLS; call++)
        trials[call] = trial_open(context, &small);
    CHECK_DEVICE(device_capture_begin(context->stream));
    for (int call = 0; call < CALLS; call++) {
        trial_enqueue(trials[call]);
        if (call == 0) {
            CHECK_DEVICE(device_event_record(event, context->stream));
            capture_read(context->stream, &first);
        }
    }
    CHECK_DEVICE(device_stream_wait_event(side, event) && device_memset_async(memory, 0, 64, side));
    capture_read(side, &waiter);
    CHECK_EQ(dependencies_count(waiter, &awaited), 1);
    size_t length;
    CHECK(awaited == first && chain_reaches(awaited, NULL, &length));
    CHECK_EQ(length, 2); /* the wait, and the first call */
    CHECK_DEVICE(device_event_record(event, side) && device_stream_wait_event(context->stream, event));
    replays_check(context, trials);
    device_event_free(event);
    device_stream_free(side);
}

Test(graphs, keep_an_event_at_the_call_after_which_it_was_recorded)
{
    hip_shim_use("6.3");
    ranks_run(2, overlap_check);
}
