/* Prints nccl-tests' table with columns added for peers and the copy floor, and the same rows as JSON. */
#include "tests/bench/report.h"

#include "tests/bench/team.h"

#include <errno.h>
#include <fcntl.h>
#include <jansson.h>
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { STDOUT_SINK, FILE_SINK, SINKS };

static const char *const memory_names[] = {"plain", "registered", "window"};
static const char *const place_keys[] = {"out_of_place", "in_place"};
static const char *const place_names[] = {"out-of-place", "in-place"};

static bool prints_table;
static char device[128];
static pthread_mutex_t sinks_lock = PTHREAD_MUTEX_INITIALIZER;
static FILE *sinks[SINKS];
static int json_rows;
static struct {
    double sum;
    int count;
} bus_bandwidths, log_ratios[MAX_LIBRARIES];

static void sink_open(int sink, FILE *file, const char *name)
{
    if (!file)
        team_fail("cannot write %s: %s", name, strerror(errno));
    fputs("[", file);
    fflush(file);
    sinks[sink] = file;
}

void report_open(void)
{
    prints_table = team.rank == 0 && !options.json;
    if (team.rank == 0 && options.json)
        sink_open(STDOUT_SINK, fdopen(fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 0), "w"), "to stdout");
    if (team.rank == 0 && options.json_path)
        sink_open(FILE_SINK, fopen(options.json_path, "we"), options.json_path);
    if (options.json)
        dup2(STDERR_FILENO, STDOUT_FILENO);
    setvbuf(stdout, NULL, _IOLBF, 0);
}

void report_close(void)
{
    pthread_mutex_lock(&sinks_lock);
    for (int i = 0; i < SINKS; i++) {
        if (sinks[i]) {
            fputs("\n]\n", sinks[i]);
            fclose(sinks[i]);
        }
        sinks[i] = NULL;
    }
    pthread_mutex_unlock(&sinks_lock);
}

/* Adds what all rows have, writes the row on a line of its own, and frees it. */
static void json_write(json_t *row, const struct library *library)
{
    json_object_update_new(row,
                           json_pack("{ss si ss ss si si}", "library", library->name, "version",
                                     library->version, "backend", device_backend_name(device_backend()),
                                     "device", device, "ranks", team.size, "emulated_nodes", options.nodes));
    int error = 0;
    pthread_mutex_lock(&sinks_lock);
    for (int i = 0; i < SINKS; i++) {
        if (sinks[i] && (fputs(json_rows ? ",\n" : "\n", sinks[i]) < 0 ||
                         json_dumpf(row, sinks[i], JSON_REAL_PRECISION(6)) || fflush(sinks[i])))
            error = errno;
    }
    json_rows++;
    pthread_mutex_unlock(&sinks_lock);
    json_decref(row);
    if (error)
        team_fail("cannot write the JSON: %s", strerror(error));
}

void report_title(void)
{
    static const char *const averages[] = {"rank 0's", "the ranks' mean", "the fastest rank's",
                                           "the slowest rank's"};
    device_require(device_name(device, sizeof(device)));
    if (!prints_table)
        return;
    printf("# ferry-bench: %d rank%s on %s (%s)", team.size, team.size == 1 ? "" : "s",
           device_backend_name(device_backend()), device);
    if (options.nodes)
        printf(", as %d emulated nodes", options.nodes);
    printf("\n# Each time is %s, the median of %d repeats; %s%s\n", averages[options.average],
           options.repeats, options.graph_launches ? "from a graph" : "eager",
           options.cpu_time ? ", enqueueing only" : "");
    if (options.late_ms)
        printf("# The last rank starts %d ms late\n", options.late_ms);
    if (options.pause_ms)
        printf("# All ranks pause for %d ms first\n", options.pause_ms);
    for (const struct library *library = libraries; library < libraries + options.library_count; library++) {
        printf("# %s: %s, version %d", library->name, library->path, library->version);
        for (int i = 0; i < library->choice->setting_count; i++)
            printf(", %s=%s", library->choice->settings[i].name, library->choice->settings[i].value);
        printf("\n");
    }
    if (options.library_count > 1)
        printf("# A ratio is the peer's figure over Ferry's: above 1, Ferry is ahead\n");
}

/* The names, or the units, of the columns that follow the root. */
static void columns_print(const char *ours, const char *peers, const char *floor)
{
    for (int i = 0; i < options.library_count * options.places.count; i++)
        fputs(i < options.places.count ? ours : peers, stdout);
    printf("%s\n", options.floor ? floor : "");
}

void report_heading(const struct shape *shape)
{
    if (!prints_table)
        return;
    printf("#\n# %s, %s buffers", shape->collective->name, memory_names[shape->memory]);
    if (shape->group > 1)
        printf(", in groups of %d", shape->group);
    printf("\n#%49s", "");
    for (int i = 0; i < options.library_count; i++) {
        for (int j = 0; j < options.places.count; j++) {
            char title[64];
            snprintf(title, sizeof(title), "%.32s %s", i ? libraries[i].name : "",
                     place_names[options.places.items[j]]);
            printf("%*s", i ? 25 : 35, title);
        }
    }
    printf("%s\n#%11s %12s %9s %7s %6s", options.floor ? "      copy" : "", "size", "count", "type", "redop",
           "root");
    columns_print("       time   algbw   busbw  #wrong", "       time  ratio #wrong", "     floor");
    printf("#%11s %12s %24s", "(B)", "(elements)", "");
    columns_print("       (us)  (GB/s)  (GB/s)        ", "       (us)              ", "      (us)");
}

/* Prints N/A for what was not measured. */
static void number_print(int width, int decimals, double value, bool known)
{
    if (known)
        printf(" %*.*f", width - 1, decimals, value);
    else
        printf("%*s", width, "N/A");
}

static double bandwidth(const struct row *row, const struct cell *cell)
{
    return cell->timing.seconds ? (double)shape_bytes(&row->shape) / cell->timing.seconds / 1e9 : 0;
}

static double ratio(const struct row *row, int library, size_t place)
{
    double ours = row->cells[0][place].timing.seconds;
    return ours ? row->cells[library][place].timing.seconds / ours : 0;
}

static void cell_print(const struct row *row, int library, size_t place)
{
    const struct cell *cell = &row->cells[library][place];
    bool timed = cell->timing.seconds > 0;
    number_print(11, 2, cell->timing.seconds * 1e6, timed);
    if (library) {
        number_print(7, 2, ratio(row, library, place), timed);
        log_ratios[library].sum += timed ? log(ratio(row, library, place)) : 0;
        log_ratios[library].count += timed;
    } else {
        double bus = bandwidth(row, cell) * shape_bus_factor(&row->shape);
        number_print(8, 2, bandwidth(row, cell), timed);
        number_print(8, 2, bus, timed);
        bus_bandwidths.sum += bus;
        bus_bandwidths.count += timed;
    }
    number_print(library ? 7 : 8, 0, (double)cell->wrong, cell->checked);
}

static const char *operator_name(const struct shape *shape)
{
    return shape->collective->reduces ? operator_names[shape->op] : "none";
}

static void row_print(const struct row *row)
{
    const struct shape *shape = &row->shape;
    printf("%12zu %12zu %9s %7s %6d", shape_bytes(shape), shape->count, types[shape->type].name,
           operator_name(shape), shape->root);
    for (int i = 0; i < options.library_count; i++)
        for (int j = 0; j < options.places.count; j++)
            cell_print(row, i, options.places.items[j]);
    if (options.floor)
        number_print(10, 2, row->floor_seconds * 1e6, row->floor_seconds > 0);
    printf("\n");
}

static json_t *cell_json(const struct row *row, int library, size_t place)
{
    const struct cell *cell = &row->cells[library][place];
    if (!cell->timing.seconds)
        return json_null();
    return json_pack("{sf sf sf so si sf so}", "time_us", cell->timing.seconds * 1e6, "algbw",
                     bandwidth(row, cell), "busbw", bandwidth(row, cell) * shape_bus_factor(&row->shape),
                     "wrong", cell->checked ? json_integer((json_int_t)cell->wrong) : json_null(),
                     "iterations", cell->timing.iterations, "ratio", ratio(row, library, place),
                     "estimate_us", cell->estimate_us ? json_real(cell->estimate_us) : json_null());
}

static json_t *row_json(const struct row *row, int library)
{
    const struct shape *shape = &row->shape;
    json_t *object =
        json_pack("{ss sI sI ss ss si si si si ss sb so}", "name", shape->collective->name, "size",
                  (json_int_t)shape_bytes(shape), "count", (json_int_t)shape->count, "type",
                  types[shape->type].name, "redop", operator_name(shape), "root", shape->root, "group",
                  shape->group, "late_ms", options.late_ms, "pause_ms", options.pause_ms, "buffers",
                  memory_names[shape->memory], "graph", options.graph_launches > 0, "floor_us",
                  row->floor_seconds ? json_real(row->floor_seconds * 1e6) : json_null());
    for (size_t place = 0; place < PLACES; place++)
        json_object_set_new(object, place_keys[place], cell_json(row, library, place));
    return object;
}

void report_row(const struct row *row)
{
    if (prints_table)
        row_print(row);
    for (int i = 0; team.rank == 0 && i < options.library_count; i++)
        json_write(row_json(row, i), &libraries[i]);
}

static void figures_print(const char *mode, const struct figure *figures, int count)
{
    printf("#\n# %-50s", mode);
    for (int i = 0; i < options.library_count; i++)
        printf(" %11s%s", libraries[i].name, i ? "   ratio" : "");
    for (const struct figure *figure = figures; figure < figures + count; figure++) {
        printf("\n  %-50s", figure->label);
        for (int i = 0; i < options.library_count; i++) {
            number_print(12, 2, figure->values[i], true);
            if (i)
                number_print(8, 2, figure->values[i] / figure->values[0], figure->values[0] > 0);
        }
    }
    printf("\n");
}

void report_figures(const char *mode, const struct figure *figures, int count)
{
    if (prints_table)
        figures_print(mode, figures, count);
    for (int i = 0; team.rank == 0 && i < options.library_count; i++) {
        json_t *row = json_pack("{ss}", "name", mode);
        for (int j = 0; j < count; j++)
            json_object_set_new(row, figures[j].key,
                                isnan(figures[j].values[i]) ? json_null() : json_real(figures[j].values[i]));
        json_write(row, &libraries[i]);
    }
}

void report_summary(size_t wrong)
{
    if (team.rank == 0 && wrong)
        fprintf(stderr, "ferry-bench: %zu elements were wrong\n", wrong);
    if (!prints_table || !bus_bandwidths.count)
        return;
    if (options.checks)
        printf("# Out of bounds values : %zu %s\n", wrong, wrong ? "FAILED" : "OK");
    printf("# Avg bus bandwidth    : %g\n", bus_bandwidths.sum / bus_bandwidths.count);
    for (int i = 1; i < options.library_count; i++)
        if (log_ratios[i].count)
            printf("# Geometric mean ratio : %.2f (%s)\n", exp(log_ratios[i].sum / log_ratios[i].count),
                   libraries[i].name);
}
