/* Chooses how many calls to time, lines the ranks up, and takes the median of the repeats. */
#include "tests/bench/timing.h"

#include "tests/bench/options.h"
#include "tests/bench/team.h"
#include "tests/support/clock.h"

#include <math.h>

enum {
    USUAL_WARMUPS = 5,
    MAX_HOST_ITERATIONS = 100000,
    MAX_EAGER_ITERATIONS = 200,
    MAX_GRAPH_ITERATIONS = 50
};

/* How long peers get to map the buffers that a capture registered, in seconds. */
static const double settling_time = 0.05;

struct batch {
    void (*enqueue)(const struct call *call);
    const struct call *call;
    int iterations;
    struct device_graph *graph; /* NULL for eager calls */
};

static void *stream, *start_event, *end_event;
static void *scratch; /* a float of 1, and room for a sum at SUM_OFFSET */
enum { SUM_OFFSET = 256 };

void *timing_open(void)
{
    const float one = 1;
    device_require(device_stream_create(&stream) && device_event_create(&start_event) &&
                   device_event_create(&end_event) && device_alloc(2 * SUM_OFFSET, &scratch) &&
                   device_upload(scratch, &one, sizeof(one)));
    return stream;
}

void timing_close(void)
{
    device_free(scratch);
    device_event_free(start_event);
    device_event_free(end_event);
    device_stream_free(stream);
}

static void ranks_sum(const struct library *library, ncclComm_t comm)
{
    CALL(library, ncclAllReduce, scratch, (char *)scratch + SUM_OFFSET, 1, ncclFloat32, ncclSum, comm,
         stream);
}

static void stream_finish(const struct library *library, ncclComm_t comm)
{
    ncclResult_t error = ncclSuccess;
    device_require(device_stream_synchronize(stream));
    team_halt_if_failed();
    CALL(library, ncclCommGetAsyncError, comm, &error);
    library_check(library, "an operation", error);
}

void timing_count_ranks(const struct library *library, ncclComm_t comm)
{
    float sum = 0;
    device_require(device_memset_async((char *)scratch + SUM_OFFSET, 0, sizeof(sum), stream));
    ranks_sum(library, comm);
    stream_finish(library, comm);
    device_require(device_download(&sum, (char *)scratch + SUM_OFFSET, sizeof(sum)));
    if (options.checks && sum != (float)team.size)
        team_fail("%s summed a 1 from each of %d ranks to %g", library->name, team.size, sum);
}

static void calls_enqueue(const struct batch *batch, int count)
{
    for (int i = 0; i < count; i++) {
        batch->enqueue(batch->call);
        if (options.blocking)
            device_require(device_stream_synchronize(stream));
    }
}

static void batch_capture(struct batch *batch)
{
    device_require(device_capture_begin(stream));
    calls_enqueue(batch, batch->iterations);
    device_require(device_capture_end(stream, &batch->graph));
}

static void graph_launch(const struct batch *batch, int count)
{
    for (int i = 0; i < count; i++) {
        team_halt_if_failed();
        device_require(device_graph_launch(batch->graph, stream));
    }
}

/* A sleep would end at another time on each rank. */
static void pause_spin(void)
{
    for (double end = clock_now() + options.pause_ms / 1e3; clock_now() < end;)
        team_halt_if_failed();
}

/* This rank's seconds for one call. Ranks leave a barrier over sockets tens of microseconds apart, so a small
 * AllReduce lines them up. An untimed launch hides the latency of the first timed one. */
static double batch_time(const struct batch *batch)
{
    const struct library *library = batch->call->library;
    team_barrier();
    ranks_sum(library, library->comm);
    if (batch->graph)
        graph_launch(batch, 1);
    if (options.pause_ms) {
        stream_finish(library, library->comm);
        pause_spin();
    }
    if (options.late_ms && team.rank == team.size - 1) {
        stream_finish(library, library->comm);
        clock_sleep(options.late_ms / 1e3);
    }
    device_require(device_event_record(start_event, stream));
    double start = clock_now();
    if (batch->graph)
        graph_launch(batch, options.graph_launches);
    else
        calls_enqueue(batch, batch->iterations);
    double seconds = clock_now() - start;
    device_require(device_event_record(end_event, stream));
    stream_finish(library, library->comm);
    if (!options.cpu_time)
        device_require(device_event_elapsed(start_event, end_event, &seconds));
    return seconds / batch->iterations / (batch->graph ? options.graph_launches : 1);
}

static int calls_fitting(double seconds, double each, int least, int most)
{
    return (int)fmax(least, fmin(most, seconds / fmax(each, 1e-8)));
}

/* The wall time of one of `count` calls, the same figure on all ranks. */
static double calls_estimate(const struct batch *batch, int count)
{
    double start = clock_now();
    calls_enqueue(batch, count);
    stream_finish(batch->call->library, batch->call->library->comm);
    return team_sum(clock_now() - start) / team.size / count;
}

/* Warms up, and returns how many calls a repeat has. The first call may set up connections, and the second
 * includes the ranks' skew, so a short one is estimated from a longer run. */
static int batch_prepare(const struct batch *batch)
{
    double share = options.budget_ms / 1e3 / options.repeats;
    int most = device_backend() == DEVICE_HOST ? MAX_HOST_ITERATIONS : MAX_EAGER_ITERATIONS;
    if (options.warmups > 0)
        calls_estimate(batch, options.warmups);
    if (options.warmups < 0)
        calls_estimate(batch, 1);
    if (options.iterations) {
        if (options.warmups < 0)
            calls_estimate(batch, USUAL_WARMUPS - 1);
        return options.iterations;
    }
    double each = calls_estimate(batch, 1);
    if (each < share)
        each = calls_estimate(batch, calls_fitting(share, each, 1, most / 4));
    if (options.graph_launches)
        return calls_fitting(share / (options.graph_launches + 1), each, 1, MAX_GRAPH_ITERATIONS);
    return calls_fitting(share, each, 1, most);
}

struct timing timing_measure(void (*enqueue)(const struct call *call), const struct call *call,
                             struct device_graph **graph)
{
    struct batch batch = {.enqueue = enqueue, .call = call};
    batch.iterations = batch_prepare(&batch);
    if (options.graph_launches) {
        batch_capture(&batch);
        if (!*graph)
            clock_sleep(settling_time);
        device_graph_free(*graph);
        *graph = batch.graph;
    }
    double seconds[MAX_REPEATS];
    for (int i = 0; i < options.repeats; i++)
        seconds[i] = team_combine(batch_time(&batch));
    return (struct timing){fmax(median(seconds, options.repeats), 1e-12), batch.iterations};
}

struct device_graph *timing_graph_make(const struct library *library)
{
    struct device_graph *graph;

    device_require(device_capture_begin(stream));
    ranks_sum(library, library->comm);
    device_require(device_capture_end(stream, &graph));
    device_require(device_graph_launch(graph, stream));
    stream_finish(library, library->comm);
    return graph;
}

void timing_run_once(const struct call *call)
{
    struct batch batch = {call_enqueue, call, 1, NULL};
    if (options.graph_launches) {
        batch_capture(&batch);
        graph_launch(&batch, 1);
    } else {
        calls_enqueue(&batch, 1);
    }
    stream_finish(call->library, call->library->comm);
    device_graph_free(batch.graph);
}
