/*
 * The search for slow ranks and links, on the timings of modelled jobs: 64 ranks on 8 nodes, with a NIC each.
 * No rank or daemon runs. The seed picks the degrees of tensor, pipeline and data parallelism, the length of
 * a step, and the noise:
 *
 *   ranks' speeds differ by up to 1.5%, and pipeline stages' work by up to 20%;
 *   each computation varies by 10%, and each transfer by 30%;
 *   each rank pauses for up to 0.1 s about once a minute;
 *   nodes are read up to 20 ms apart.
 */
#include <criterion/criterion.h>
#include <string.h>
#include <sys/param.h>

#include "daemon/ctl/slow.h"
#include "tests/support/brief.h"
#include "tests/support/check.h"
#include "tests/support/random.h"

TestSuite(model, .timeout = 120);

enum { RANKS = 64, NODE_RANKS = 8, RUNS = 100, MICROBATCHES = 8 };
enum { ONSET_SECONDS = 4, LIMIT_SECONDS = 10, BINS_PER_SECOND = 100 };
enum { BINS = (ONSET_SECONDS + LIMIT_SECONDS) * BINS_PER_SECOND + 3 };
enum axis { TENSOR, PIPELINE, DATA, AXES };
enum direction {
    FORWARD,
    BACKWARD,
    AROUND,
    DIRECTIONS
}; /* of a rank's links: in its pipeline, and its ring */
enum fault { NO_FAULT, SLOW_RANK, SLOW_LINK };

static const double RATE = 1e10; /* bytes a second */

/* Each series is summed into a running total at the end. */
struct modelled_rank {
    double now, speed;
    double inside[AXES][BINS], busy[DIRECTIONS][BINS], bytes[DIRECTIONS][BINS];
};

static struct model {
    struct random random;
    int sizes[AXES], strides[AXES];
    double work, transfer; /* seconds for a stage's forward pass, and for a step's gradients */
    enum fault fault;
    int culprit;
    struct modelled_rank ranks[RANKS];
} model;

static double between(double low, double high)
{
    return low + (high - low) * (double)(random_next(&model.random) >> 11) * 0x1p-53;
}

static int place_of(int rank, enum axis axis)
{
    return rank / model.strides[axis] % model.sizes[axis];
}

static int first_of(int rank, enum axis axis)
{
    return rank - place_of(rank, axis) * model.strides[axis];
}

static int peer_of(int rank, enum direction direction)
{
    enum axis axis = direction == AROUND ? DATA : PIPELINE;
    int place = place_of(rank, axis) + (direction == BACKWARD ? model.sizes[axis] - 1 : 1);
    return first_of(rank, axis) + place % model.sizes[axis] * model.strides[axis];
}

static bool suffers(int rank, enum fault fault)
{
    return model.fault == fault && rank == model.culprit && model.ranks[rank].now >= ONSET_SECONDS;
}

static void series_add(double *bins, double start, double end, double weight)
{
    for (int bin = (int)(start * BINS_PER_SECOND); bin < BINS && bin < end * BINS_PER_SECOND; bin++)
        bins[bin] +=
            weight * (MIN(end, (bin + 1.0) / BINS_PER_SECOND) - MAX(start, (double)bin / BINS_PER_SECOND));
}

static void operation_run(int rank, enum axis axis, double end)
{
    struct modelled_rank *self = &model.ranks[rank];
    end = MAX(end, self->now + 1e-5);
    series_add(self->inside[axis], self->now, end, 1);
    self->now = end;
}

/* Returns when it ends. */
static double transfer_run(int rank, enum direction direction, double start, double seconds)
{
    int peer = peer_of(rank, direction);
    if (peer / NODE_RANKS == rank / NODE_RANKS)
        return start + seconds / 8;
    double stretch = between(0.85, 1.15) * (suffers(rank, SLOW_LINK) || suffers(peer, SLOW_LINK) ? 2 : 1);
    series_add(model.ranks[rank].busy[direction], start, start + seconds * stretch, 1);
    series_add(model.ranks[rank].bytes[direction], start, start + seconds * stretch, RATE / stretch);
    return start + seconds * stretch;
}

static void all_reduce(int first, enum axis axis)
{
    int stride = model.strides[axis], end = first + model.sizes[axis] * stride;
    double start = 0;

    for (int rank = first; rank < end; rank += stride)
        start = MAX(start, model.ranks[rank].now);
    double done = start + model.work / 10;
    for (int rank = first; rank < end && axis == DATA; rank += stride) {
        double sent = transfer_run(rank, AROUND, start, model.transfer);
        done = MAX(done, sent);
    }
    for (int rank = first; rank < end && model.sizes[axis] > 1; rank += stride)
        operation_run(rank, axis, done);
}

/* One microbatch through one replica. */
static void pass_run(int first, enum direction direction)
{
    int stages = model.sizes[PIPELINE], width = model.sizes[TENSOR];
    double arrivals[NODE_RANKS] = {0};

    for (int step = 0; step < stages; step++) {
        int group = first + (direction == FORWARD ? step : stages - 1 - step) * width;
        for (int rank = group; rank < group + width; rank++) {
            struct modelled_rank *self = &model.ranks[rank];
            if (step > 0)
                operation_run(rank, PIPELINE, arrivals[rank - group]);
            double work = model.work * (direction == FORWARD ? 1 : 2) * self->speed * between(0.95, 1.05);
            self->now +=
                work * (suffers(rank, SLOW_RANK) ? 1.05 : 1) + (between(0, 60) < work ? between(0, 0.1) : 0);
        }
        all_reduce(group, TENSOR);
        for (int rank = group; rank < group + width && step + 1 < stages; rank++) {
            arrivals[rank - group] = transfer_run(rank, direction, model.ranks[rank].now, model.work / 10);
            operation_run(rank, PIPELINE, 0);
        }
    }
}

static void series_sum(double (*series)[BINS], int count)
{
    for (int index = 0; index < count; index++)
        for (int bin = 1; bin < BINS; bin++)
            series[index][bin] += series[index][bin - 1];
}

static void model_run(enum fault fault, int seed)
{
    static const int layouts[][AXES] = {{1, 1, 64}, {8, 1, 8}, {8, 2, 4}, {4, 4, 4}, {2, 4, 8}, {1, 8, 8}};
    double stage_work[NODE_RANKS];

    memset(&model, 0, sizeof model);
    model.random = random_open((uint64_t)fault * RUNS + (uint64_t)seed);
    memcpy(model.sizes, layouts[seed % 6], sizeof model.sizes);
    memcpy(model.strides, (int[]){1, model.sizes[TENSOR], RANKS / model.sizes[DATA]}, sizeof model.strides);
    model.work = between(0.003, 0.02);
    model.transfer = model.work * between(3, 8);
    model.fault = fault;
    model.culprit = (int)random_below(&model.random, RANKS);
    if (model.sizes[DATA] == RANKS) /* only the ranks at a node's ends use the network */
        model.culprit |= fault == SLOW_LINK ? NODE_RANKS - 1 : 0;
    for (int stage = 0; stage < NODE_RANKS; stage++)
        stage_work[stage] = between(0.9, 1.1);
    for (int rank = 0; rank < RANKS; rank++)
        model.ranks[rank].speed = stage_work[place_of(rank, PIPELINE)] * between(0.9925, 1.0075);

    while (model.ranks[0].now * BINS_PER_SECOND < BINS) {
        for (int first = 0; first < RANKS; first += model.strides[DATA])
            for (int pass = 0; pass < 2 * MICROBATCHES; pass++)
                pass_run(first, pass < MICROBATCHES ? FORWARD : BACKWARD);
        for (int first = 0; first < model.strides[DATA]; first++)
            all_reduce(first, DATA);
    }
    for (struct modelled_rank *rank = model.ranks; rank < model.ranks + RANKS; rank++) {
        series_sum(rank->inside, AXES);
        series_sum(rank->busy, DIRECTIONS);
        series_sum(rank->bytes, DIRECTIONS);
    }
}

/* Reports. */

static double slice_of(const double *totals, int last_bin, int slice)
{
    int width = (int)(TIMING_SLICE_NS / (1000000000 / BINS_PER_SECOND));
    int end = last_bin - (TIMING_SLICES - 1 - slice) * width;
    return (end < 0 ? 0 : totals[end]) - (end < width ? 0 : totals[end - width]);
}

static uint64_t comm_of(int rank, enum axis axis)
{
    return 1 + (uint64_t)first_of(rank, axis) * AXES + axis;
}

static void link_report(struct timings *timings, int rank, enum direction direction, int last_bin)
{
    enum axis axis = direction == AROUND ? DATA : PIPELINE;
    Ferry__CommReport piece = FERRY__COMM_REPORT__INIT;
    Ferry__LinkRate rate = FERRY__LINK_RATE__INIT;
    uint32_t busy[TIMING_SLICES];
    uint64_t bytes[TIMING_SLICES];
    char nic[16];

    for (int slice = 0; slice < TIMING_SLICES; slice++) {
        busy[slice] = (uint32_t)(1e6 * slice_of(model.ranks[rank].busy[direction], last_bin, slice));
        bytes[slice] = (uint64_t)slice_of(model.ranks[rank].bytes[direction], last_bin, slice);
    }
    rate.comm = comm_of(rank, axis);
    snprintf(nic, sizeof nic, "nic%d", rank);
    rate.nic = nic;
    rate.from = rate.rank = (uint32_t)place_of(rank, axis);
    rate.to = rate.peer = (uint32_t)place_of(peer_of(rank, direction), axis);
    rate.n_busy = rate.n_bytes = TIMING_SLICES;
    rate.busy = busy;
    rate.bytes = bytes;
    piece.n_rates = model.ranks[rank].bytes[direction][BINS - 1] > 0;
    piece.rates = &(Ferry__LinkRate *){&rate};
    timings_add(timings, &piece);
}

static void rank_report(struct timings *timings, int rank, int last_bin)
{
    Ferry__CommReport piece = FERRY__COMM_REPORT__INIT;
    Ferry__DeviceTimes device = FERRY__DEVICE_TIMES__INIT;
    Ferry__CommTimes comms[AXES], *list[AXES];
    uint32_t inside[AXES][TIMING_SLICES];

    for (enum axis axis = 0; axis < AXES; axis++) {
        Ferry__CommTimes *times = list[device.n_comms] = &comms[axis];
        ferry__comm_times__init(times);
        times->comm = comm_of(rank, axis);
        times->rank = (uint32_t)place_of(rank, axis);
        times->size = (uint32_t)model.sizes[axis];
        times->has_transfers = axis == PIPELINE;
        times->has_collectives = axis != PIPELINE;
        for (times->inside = inside[axis]; times->n_inside < TIMING_SLICES; times->n_inside++)
            inside[axis][times->n_inside] =
                (uint32_t)(1e6 * slice_of(model.ranks[rank].inside[axis], last_bin, (int)times->n_inside));
        device.n_comms += times->size > 1;
    }
    device.id = device.rank = (uint32_t)rank;
    device.pid = rank;
    device.comms = list;
    piece.size = RANKS;
    piece.n_devices = 1;
    piece.devices = &(Ferry__DeviceTimes *){&device};
    timings_add(timings, &piece);
    for (enum direction direction = 0; direction < DIRECTIONS; direction++)
        link_report(timings, rank, direction, last_bin);
}

enum outcome { OUTCOME_HEALTHY, OUTCOME_NAMED, OUTCOME_WRONG };

/* Asks about the data-parallel communicator of some rank, which seldom has the culprit. */
static enum outcome outcome_at(int second)
{
    struct timings timings = {0};
    enum outcome outcome = OUTCOME_HEALTHY;

    for (int rank = 0, skew = 0; rank < RANKS; rank++) {
        skew = rank % NODE_RANKS ? skew : (int)random_below(&model.random, 3);
        rank_report(&timings, rank, second * BINS_PER_SECOND + skew);
    }
    slow_ranks_find(&timings);
    slow_links_find(&timings);
    const struct slow_cause *cause =
        cause_find(&timings, comm_of((int)random_below(&model.random, RANKS), DATA));
    if (cause) {
        bool is_named =
            cause->device->pid == model.culprit || (cause->peer && cause->peer->pid == model.culprit);
        enum verdict expected = model.fault == SLOW_RANK ? VERDICT_SLOW : VERDICT_SLOW_LINK;
        outcome = model.fault && is_named && cause->verdict == expected ? OUTCOME_NAMED : OUTCOME_WRONG;
    }
    timings_clear(&timings);
    return outcome;
}

/* Asks every second, and counts the runs whose first verdict other than healthy is `wanted`. */
static int runs_count(enum fault fault, enum outcome wanted)
{
    int count = 0;

    for (int seed = 0; seed < rounds_of(RUNS); seed++) {
        enum outcome outcome = OUTCOME_HEALTHY;
        model_run(fault, seed);
        for (int second = 1; second <= ONSET_SECONDS + LIMIT_SECONDS && !outcome; second++)
            outcome = outcome_at(second);
        count += outcome == wanted;
    }
    cr_log_info("%d of %d runs", count, rounds_of(RUNS));
    return count;
}

Test(model, a_rank_that_is_5_percent_slow_is_named)
{
    cr_assert_geq(runs_count(SLOW_RANK, OUTCOME_NAMED), rounds_of(RUNS) * 95 / 100);
}

Test(model, a_link_at_half_its_rate_is_named)
{
    cr_assert_geq(runs_count(SLOW_LINK, OUTCOME_NAMED), rounds_of(RUNS) * 95 / 100);
}

Test(model, healthy_jobs_raise_no_alarm)
{
    cr_assert_eq(runs_count(NO_FAULT, OUTCOME_HEALTHY), rounds_of(RUNS));
}
