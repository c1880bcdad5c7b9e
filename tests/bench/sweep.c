/* Walks the table, with one pair of buffers for each library and kind of memory. */
#include "tests/bench/sweep.h"

#include "tests/bench/pattern.h"
#include "tests/bench/team.h"
#include "tests/support/clock.h"

#include <stdlib.h>

/* How long peers get to map registered buffers, in seconds. Until they have, Ferry stages the data. */
static const double settling_time = 0.05;

struct workspace {
    struct buffer input, output;
    struct device_graph *graphs[PLACES];
};

struct sweep {
    void *stream;
    struct workspace workspaces[MAX_LIBRARIES];
    struct device_graph *floor_graph;
    unsigned seed;
    size_t wrong;
};

static size_t buffer_size(void)
{
    size_t largest = 0;
    for (int i = 0; i < options.sizes.count; i++)
        largest = options.sizes.items[i] > largest ? options.sizes.items[i] : largest;
    largest += (size_t)options.unalign * sizeof(double);
    return largest ? (largest + NCCL_WIN_REQUIRED_ALIGNMENT - 1) / NCCL_WIN_REQUIRED_ALIGNMENT *
                         NCCL_WIN_REQUIRED_ALIGNMENT
                   : NCCL_WIN_REQUIRED_ALIGNMENT;
}

struct sweep *sweep_open(void *stream, enum memory memory)
{
    struct sweep *sweep = calloc(1, sizeof(*sweep));
    if (!sweep)
        team_fail("out of memory");
    sweep->stream = stream;
    for (int i = 0; i < options.library_count; i++) {
        struct workspace *workspace = &sweep->workspaces[i];
        team_step("preparing buffers for -R %d", memory);
        library_enter(&libraries[i]);
        *workspace = (struct workspace){.input = buffer_alloc(&libraries[i], memory, buffer_size()),
                                        .output = buffer_alloc(&libraries[i], memory, buffer_size())};
        buffer_register(&libraries[i], &workspace->input);
        buffer_register(&libraries[i], &workspace->output);
        team_barrier();
    }
    if (memory == MEMORY_REGISTERED)
        clock_sleep(settling_time);
    return sweep;
}

void sweep_close(struct sweep *sweep)
{
    if (!sweep)
        return;
    team_step("freeing buffers");
    device_graph_free(sweep->floor_graph);
    for (int i = 0; i < options.library_count; i++) {
        struct workspace *workspace = &sweep->workspaces[i];
        library_enter(&libraries[i]);
        for (int place = 0; place < PLACES; place++)
            device_graph_free(workspace->graphs[place]);
        team_barrier();
        buffer_free(&libraries[i], &workspace->input);
        buffer_free(&libraries[i], &workspace->output);
    }
    free(sweep);
}

static struct call call_make(const struct sweep *sweep, const struct shape *shape, int library,
                             enum place place)
{
    const struct workspace *workspace = &sweep->workspaces[library];
    struct call call = {*shape, &libraries[library], (ncclRedOp_t)shape->op, .stream = sweep->stream};
    library_enter(&libraries[library]);
    call_place(&call, place, workspace->input.data, workspace->output.data);
    return call;
}

static double call_estimate(const struct call *call)
{
    ncclSimInfo_t simulation = NCCL_SIM_INFO_INITIALIZER;

    CALL(call->library, ncclGroupStart, );
    call_enqueue(call);
    CALL(call->library, ncclGroupSimulateEnd, &simulation);
    return simulation.estimatedTime;
}

/* The checks come last, so that they take the path that was timed. */
struct cell sweep_cell(struct sweep *sweep, const struct shape *shape, int library, enum place place)
{
    struct call call = call_make(sweep, shape, library, place);
    team_step("%s of %zu bytes by %s (%s, -R %d, %s place)", shape->collective->name, shape_bytes(shape),
              call.library->name, types[shape->type].name, shape->memory,
              place == IN_PLACE ? "in" : "out of");
    uint64_t scalar = 0;
    if (shape->op == OPERATOR_MULSUM) {
        pattern_scalar(shape->type, &scalar);
        CALL(call.library, ncclRedOpCreatePreMulSum, &call.op, &scalar, shape->type, ncclScalarHostImmediate,
             call.library->comm);
    }
    pattern_fill(&call, ++sweep->seed);
    struct cell cell = {
        .timing = timing_measure(call_enqueue, &call, &sweep->workspaces[library].graphs[place]),
        .estimate_us = library == 0 ? call_estimate(&call) : 0,
        .checked = options.checks > 0,
    };
    for (int i = 0; i < options.checks; i++) {
        pattern_fill(&call, ++sweep->seed);
        timing_run_once(&call);
        cell.wrong += (size_t)team_sum((double)pattern_check(&call, sweep->seed));
    }
    if (shape->op == OPERATOR_MULSUM)
        CALL(call.library, ncclRedOpDestroy, call.op, call.library->comm);
    sweep->wrong += cell.wrong;
    return cell;
}

static void copy_enqueue(const struct call *call)
{
    device_require(device_copy_async(call->output, call->input, shape_bytes(&call->shape), call->stream));
}

static double floor_time(struct sweep *sweep, const struct shape *shape)
{
    struct call call = call_make(sweep, shape, 0, OUT_OF_PLACE);
    team_step("copying %zu bytes", shape_bytes(shape));
    return timing_measure(copy_enqueue, &call, &sweep->floor_graph).seconds;
}

static bool cell_exists(const struct shape *shape, const struct library *library, enum place place)
{
    if (place == IN_PLACE && shape->collective->out_of_place_only)
        return false;
    return !shape->collective->reduces || !library->adapter_reduces ||
           library->adapter_reduces(shape->type, (ncclRedOp_t)shape->op);
}

static void sizes_run(struct sweep *sweep, struct shape shape)
{
    for (int size = 0; size < options.sizes.count; size++) {
        shape.count = shape_count(&shape, options.sizes.items[size]);
        struct row row = {.shape = shape};
        for (int library = 0; library < options.library_count; library++) {
            for (int i = 0; i < options.places.count; i++) {
                enum place place = (enum place)options.places.items[i];
                if (cell_exists(&shape, &libraries[library], place))
                    row.cells[library][place] = sweep_cell(sweep, &shape, library, place);
            }
        }
        if (options.floor && shape.count)
            row.floor_seconds = floor_time(sweep, &shape);
        report_row(&row);
    }
}

static void collective_run(struct sweep *sweep, struct shape shape)
{
    const struct collective *collective = shape.collective;
    bool rooted = collective->from_root || collective->to_root;
    report_heading(&shape);
    for (int type = 0; type < options.types.count; type++) {
        for (int op = 0; op < (collective->reduces ? options.operators.count : 1); op++) {
            for (int root = 0; root < (rooted ? options.roots.count : 1); root++) {
                shape.type = (ncclDataType_t)options.types.items[type];
                shape.op = collective->reduces ? (int)options.operators.items[op] : ncclSum;
                shape.root = rooted ? (int)options.roots.items[root] : -1;
                sizes_run(sweep, shape);
            }
        }
    }
}

size_t sweep_run(void *stream)
{
    size_t wrong = 0;
    for (int i = 0; options.collectives.count && i < options.memories.count; i++) {
        enum memory memory = (enum memory)options.memories.items[i];
        struct sweep *sweep = sweep_open(stream, memory);
        for (int j = 0; j < options.collectives.count; j++)
            for (int k = 0; k < options.groups.count; k++)
                collective_run(sweep, (struct shape){.collective = &collectives[options.collectives.items[j]],
                                                     .group = (int)options.groups.items[k],
                                                     .memory = memory});
        wrong += sweep->wrong;
        sweep_close(sweep);
    }
    return wrong;
}
