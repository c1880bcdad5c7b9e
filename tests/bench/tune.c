/*
 * A candidate is an algorithm, a protocol and a number of channels. Each gets a communicator whose tuning
 * file has just that row, and is timed and checked at every size at which it runs in a way not yet seen.
 */
#include "tests/bench/tune.h"

#include "libclient/api/selection.h"
#include "tests/bench/sweep.h"
#include "tests/bench/team.h"
#include "tests/bench/tune_file.h"
#include "tests/support/clock.h"
#include "tests/support/device.h"

#include <dlfcn.h>
#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MAX_SIZES = 28, MAX_CANDIDATES = 128, BAR_WIDTH = 30 };

/* Sizes beyond these run like the nearest that was measured. */
enum { SMALL_BYTES = 4 << 10, LARGE_BYTES = 64 << 20 };

/* A candidate replaces the default, or one with fewer channels, only if it takes less than this of its time.
 */
static const double margin = 0.97;

struct trial {
    struct selection_answer ran;
    double seconds;
};

/* Of one collective at one size. The first is the default's. */
struct trials {
    struct trial list[MAX_CANDIDATES];
    int count;
};

struct tuner {
    struct library *library;
    __typeof__(ferrySelectionInternal) *ask;
    void *stream;
    struct selection_answer defaults[COLLECTIVES]; /* for what does not depend on the size */
    int steps, steps_done;
    double started;
    struct trials trials[MAX_SIZES];
    struct tuning_row rows[COLLECTIVES * MAX_SIZES];
    size_t row_count;
};

static uint32_t kind_of(size_t collective)
{
    return collective_find(collectives[collective].name);
}

static int size_compare(const void *one, const void *other)
{
    return (*(const size_t *)one > *(const size_t *)other) - (*(const size_t *)one < *(const size_t *)other);
}

/* Sorts a list, and keeps each item that `keeps` takes once. */
static void list_tidy(struct list *list, bool (*keeps)(size_t item))
{
    int count = 0;

    qsort(list->items, (size_t)list->count, sizeof(*list->items), size_compare);
    for (int i = 0; i < list->count; i++)
        if (keeps(list->items[i]) && (!count || list->items[count - 1] != list->items[i]))
            list->items[count++] = list->items[i];
    list->count = count;
}

static bool is_tunable(size_t collective)
{
    return kind_of(collective) != OPERATION_NONE;
}

static bool is_not_empty(size_t size)
{
    return size > 0;
}

void tune_prepare(void)
{
    list_tidy(&options.collectives, is_tunable);
    list_tidy(&options.sizes, is_not_empty);
    if (!options.collectives.count)
        usage_fail("tune is for collectives; sends and receives have one algorithm");
    if (!options.sizes.count || options.sizes.count > MAX_SIZES)
        usage_fail("tune takes 1 to %d sizes above 0, not %d", MAX_SIZES, options.sizes.count);
    if (options.init || options.idle || options.registration || options.library_count > 1 ||
        options.nodes > 1 || options.json || options.json_path || options.late_ms || options.pause_ms ||
        options.cpu_time)
        usage_fail("tune cannot go with init, register, idle, --lib, --nodes, --late, --pause, -C or JSON");
    if (options.types.count > 1 || options.memories.count > 1 || options.roots.count > 1 ||
        options.operators.count > 1 || options.operators.items[0] != ncclSum || options.groups.count > 1 ||
        options.groups.items[0] > 1)
        usage_fail("tune times single sums, with one value each of -d, -R and -r");
    tune_file_check(options.tuning_path);
}

static void progress_show(const struct tuner *tuner, const char *doing)
{
    static const char full[BAR_WIDTH + 1] = "##############################";

    if (team.rank != 0 || !isatty(STDERR_FILENO))
        return;
    fputs("\r\033[K", stderr);
    if (doing)
        fprintf(stderr, "[%-*.*s] %3d%% %4.0f s  %s", BAR_WIDTH, BAR_WIDTH * tuner->steps_done / tuner->steps,
                full, 100 * tuner->steps_done / tuner->steps, clock_now() - tuner->started, doing);
}

/* These would outrank the candidates. An empty variable also hides what nccl.conf says. */
static void overrides_clear(void)
{
    setenv("NCCL_ALGO", "", 1);
    setenv("NCCL_PROTO", "", 1);
    setenv("FERRY_PACKET_BYTES", "", 1);
}

/* Each rank has a file of its own, in memory. */
static void connect_with(struct tuner *tuner, const struct tuning_row *row, size_t count)
{
    char path[32];
    FILE *file = fdopen(memfd_create("tuning", MFD_CLOEXEC), "w");

    if (!file)
        team_fail("cannot make a tuning file in memory: %s", strerror(errno));
    tune_rows_print(file, row, count);
    fflush(file);
    snprintf(path, sizeof(path), "/proc/self/fd/%d", fileno(file));
    setenv("FERRY_TUNING_FILE", path, 1);
    team_step("connecting");
    tuner->library->comm = library_connect(tuner->library);
    fclose(file);
}

static void disconnect(struct tuner *tuner)
{
    ncclComm_t comm = tuner->library->comm;

    team_barrier();
    tuner->library->comm = NULL;
    CALL(tuner->library, ncclCommDestroy, comm);
}

static struct shape shape_of(size_t collective, int size)
{
    struct shape shape = {.collective = &collectives[collective],
                          .type = (ncclDataType_t)options.types.items[0],
                          .op = ncclSum,
                          .group = 1,
                          .memory = (enum memory)options.memories.items[0]};

    shape.root = shape.collective->from_root || shape.collective->to_root ? (int)options.roots.items[0] : -1;
    shape.count = shape_count(&shape, options.sizes.items[size]);
    return shape;
}

static struct selection_answer ask(const struct tuner *tuner, size_t collective, int size)
{
    struct shape shape = shape_of(collective, size);
    struct selection_answer answer;

    library_check(tuner->library, "tune",
                  tuner->ask(tuner->library->comm, kind_of(collective), shape.count, shape.type, &answer));
    return answer;
}

/* From few channels to many. The default comes first, and again last, so that one slow moment cannot lose it.
 */
static int candidates_list(const struct tuner *tuner, size_t collective,
                           struct tuning_row candidates[MAX_CANDIDATES])
{
    struct tuning_row row = {.arch = "*",
                             .links = TUNING_ANY_LINKS,
                             .ranks.last = UINT64_MAX,
                             .collective = kind_of(collective),
                             .sizes.last = UINT64_MAX};
    const struct selection_answer *node = &tuner->defaults[collective];
    int count = 0;

    candidates[count++] = row;
    for (int halvings = 3; halvings >= 0; halvings--) {
        row.channels = node->most_channels >> halvings;
        for (uint32_t i = 0; row.channels && i < node->rival_count; i++) {
            const struct selection_rival *rival = &node->rivals[i];
            if (rival->reorders && !options.any_order)
                continue;
            snprintf(row.algorithm, sizeof(row.algorithm), "%s", rival->name);
            for (row.protocol = rival->has_ll ? TUNING_PROTOCOL_LL : TUNING_PROTOCOL_SIMPLE;
                 row.protocol <= TUNING_PROTOCOL_SIMPLE && count < MAX_CANDIDATES - 1; row.protocol++)
                candidates[count++] = row;
        }
    }
    if (device_backend() != DEVICE_HOST && collective_only_copies(row.collective) &&
        count < MAX_CANDIDATES - 1) {
        row = candidates[0];
        snprintf(row.algorithm, sizeof(row.algorithm), "%s", node->rivals[0].name);
        row.protocol = TUNING_PROTOCOL_COPY;
        candidates[count++] = row;
    }
    candidates[count++] = candidates[0];
    return count;
}

static bool trials_have(const struct trials *trials, const struct selection_answer *ran)
{
    for (const struct trial *trial = trials->list; trial < trials->list + trials->count; trial++)
        if (!strcmp(trial->ran.algorithm, ran->algorithm) && trial->ran.protocol == ran->protocol &&
            trial->ran.channels == ran->channels)
            return true;
    return false;
}

static void candidate_run(struct tuner *tuner, size_t collective, const struct tuning_row *candidate)
{
    struct sweep *sweep = NULL;

    connect_with(tuner, candidate, 1);
    for (int size = 0; size < options.sizes.count; size++, tuner->steps_done++) {
        struct trials *trials = &tuner->trials[size];
        struct trial trial = {ask(tuner, collective, size), 0};
        struct shape shape = shape_of(collective, size);
        bool is_default_again = trials->count && !candidate->algorithm[0];
        if (!is_default_again && trials_have(trials, &trial.ran))
            continue;
        progress_show(tuner, shape.collective->name);
        sweep = sweep ? sweep : sweep_open(tuner->stream, shape.memory);
        enum place place =
            shape.collective->out_of_place_only ? OUT_OF_PLACE : (enum place)options.places.items[0];
        struct cell cell = sweep_cell(sweep, &shape, 0, place);
        if (cell.wrong)
            team_fail("%s of %zu bytes is wrong with %s and %s", shape.collective->name, shape_bytes(&shape),
                      trial.ran.algorithm, tuning_protocol_names[trial.ran.protocol]);
        trial.seconds = cell.timing.seconds;
        if (is_default_again)
            trials->list[0].seconds = fmin(trials->list[0].seconds, trial.seconds);
        else
            trials->list[trials->count++] = trial;
    }
    sweep_close(sweep);
    disconnect(tuner);
}

static const struct trial *trials_best(const struct trials *trials)
{
    const struct trial *best = trials->list;

    for (const struct trial *trial = best; trial < trials->list + trials->count; trial++)
        if (trial->seconds < best->seconds * margin)
            best = trial;
    return best;
}

/* A size's choice holds from the size before it. */
static void row_add(struct tuner *tuner, size_t collective, int size, const struct trial *best)
{
    const struct selection_key *key = &best->ran.key;
    struct shape shape = shape_of(collective, size);
    size_t bytes = options.sizes.items[size];
    struct tuning_row *last = &tuner->rows[tuner->row_count ? tuner->row_count - 1 : 0],
                      row = {
                          .links = 1u << key->links,
                          .ranks = {key->ranks, key->ranks},
                          .collective = kind_of(collective),
                          .sizes.first = size                   ? options.sizes.items[size - 1]
                                         : bytes <= SMALL_BYTES ? 0
                                                                : shape_bytes(&shape),
                          .sizes.last =
                              size == options.sizes.count - 1 && bytes >= LARGE_BYTES ? UINT64_MAX : bytes,
                          .protocol = best->ran.protocol,
                          .channels = best->ran.most_channels > 1 ? best->ran.channel_limit : 0,
                      };

    snprintf(row.arch, sizeof(row.arch), "%s", key->arch);
    snprintf(row.algorithm, sizeof(row.algorithm), "%s", best->ran.algorithm);
    if (size && !strcmp(last->algorithm, row.algorithm) && last->protocol == row.protocol &&
        last->channels == row.channels)
        last->sizes.last = row.sizes.last;
    else
        tuner->rows[tuner->row_count++] = row;
}

static void trial_print(const struct trial *trial)
{
    printf("  %-9s %-6s %4u %10.2f", trial->ran.algorithm, tuning_protocol_names[trial->ran.protocol],
           trial->ran.channels, trial->seconds * 1e6);
}

static void collective_tune(struct tuner *tuner, size_t collective)
{
    struct tuning_row candidates[MAX_CANDIDATES];
    int count = candidates_list(tuner, collective, candidates);

    memset(tuner->trials, 0, sizeof(tuner->trials));
    for (int i = 0; i < count; i++)
        candidate_run(tuner, collective, &candidates[i]);
    if (team.rank != 0)
        return;

    progress_show(tuner, NULL);
    printf("#\n# %-14s%-16s %4s %10s  %-16s %4s %10s  %5s\n", collectives[collective].name, "default", "CTAs",
           "time (us)", "fastest", "CTAs", "time (us)", "ratio");
    for (int size = 0; size < options.sizes.count; size++) {
        const struct trial *usual = tuner->trials[size].list, *best = trials_best(&tuner->trials[size]);
        printf("%14zu", options.sizes.items[size]);
        trial_print(usual);
        trial_print(best);
        printf("  %5.2f\n", usual->seconds / best->seconds);
        row_add(tuner, collective, size, best);
    }
    fflush(stdout);
}

void tune_run(void *stream)
{
    static struct tuner tuner;
    struct tuning_row candidates[MAX_CANDIDATES];

    if (team.size < 2)
        team_fail("tune needs 2 ranks or more");
    tuner.library = &libraries[0];
    tuner.ask = (__typeof__(tuner.ask))dlsym(tuner.library->handle, "ferrySelectionInternal");
    tuner.stream = stream;
    tuner.started = clock_now();
    if (!tuner.ask)
        library_lacks(tuner.library, "ferrySelectionInternal");
    overrides_clear();
    connect_with(&tuner, NULL, 0);
    for (int i = 0; i < options.collectives.count; i++) {
        size_t collective = options.collectives.items[i];
        tuner.defaults[collective] = ask(&tuner, collective, 0);
        tuner.steps += candidates_list(&tuner, collective, candidates) * options.sizes.count;
    }
    disconnect(&tuner);

    const struct selection_key *key = &tuner.defaults[options.collectives.items[0]].key;
    if (team.rank == 0)
        printf("# Tuning %u ranks: arch %s, links %s\n", key->ranks, key->arch, link_kind_names[key->links]);
    for (int i = 0; i < options.collectives.count; i++)
        collective_tune(&tuner, options.collectives.items[i]);
    if (team.rank != 0)
        return;
    team_step("writing %s", options.tuning_path);
    if (!tune_file_write(options.tuning_path, tuner.rows, tuner.row_count))
        team_fail("cannot write %s: %s", options.tuning_path, strerror(errno));
    char *path = realpath(options.tuning_path, NULL);
    printf("#\n# Wrote %zu rows. To use them, set FERRY_TUNING_FILE=%s\n", tuner.row_count,
           path ? path : options.tuning_path);
    free(path);
}
