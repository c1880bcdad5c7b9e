/* Parses the command line. Flags that nccl-tests has keep its letters and names. */
#include "tests/bench/options.h"

#include "ipc/version.h"
#include "tests/bench/collective.h"

#include <getopt.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MAX_BYTES ((size_t)1 << 40)
#define ALL_ROOTS SIZE_MAX
enum { MAX_LIST = 100000, MAX_GROUP = 4096, MILLION = 1000000 };

static const char usage[] =
    "usage: ferry-bench WHAT[,WHAT...] [OPTION...]\n"
    "\n"
    "Times and checks collectives. WHAT is all_reduce, all_gather, reduce_scatter, alltoall, sendrecv,\n"
    "broadcast, reduce, gather, scatter, or all of those; send, from the first rank to the last; init, for\n"
    "the cost of a communicator; register, for that of registering; or idle, for that of the daemon.\n"
    "tune finds the fastest algorithms for one node, of the collectives named or of all, from 1K to 256M.\n"
    "A LIST is separated by commas. Sizes take K, M and G.\n"
    "\n"
    "      --ranks N             fork N ranks (2, unless under mpirun, srun or torchrun)\n"
    "      --nodes N             deal forked ranks to N emulated nodes\n"
    "      --port N              where launched ranks meet, at MASTER_ADDR (MASTER_PORT + 1, or 29617)\n"
    "      --lib PATH|mpi        also time this library; may be repeated\n"
    "      --env NAME=VALUE      a setting for the last --lib alone, or for Ferry before any\n"
    "\n"
    "  -b, --minbytes SIZE       the first size (32M)\n"
    "  -e, --maxbytes SIZE       the last size (32M); for register, the buffer's size (256M)\n"
    "  -i, --stepbytes SIZE      add this at each step (1M)\n"
    "  -f, --stepfactor N        multiply by this instead\n"
    "      --sizes LIST          just these sizes\n"
    "  -d, --datatype LIST|all   int8 uint8 int32 uint32 int64 uint64 half float double bfloat16\n"
    "                            f8e4m3 f8e5m2 (float)\n"
    "  -o, --op LIST|all         sum prod max min avg mulsum (sum)\n"
    "  -r, --root LIST|all       (0)\n"
    "      --group LIST          divide each size among this many calls in one group (1)\n"
    "  -R, --local_register LIST 0 plain buffers, 1 registered, 2 windows (0)\n"
    "      --place LIST          out, in (both)\n"
    "  -u, --unalign N           start the buffers N elements late (0)\n"
    "\n"
    "  -n, --iters N             calls in a repeat (as many as fit the budget)\n"
    "  -w, --warmup_iters N      untimed calls (a few)\n"
    "      --repeats N           report the median of N repeats (5)\n"
    "      --budget MS           the time to aim at for all repeats of one figure (10)\n"
    "  -G, --cudagraph N         capture the calls, and launch the graph N times in a repeat (0)\n"
    "  -z, --blocking 0|1        wait for each call (0)\n"
    "      --late MS             the last rank starts each repeat this late, and -n is 1 (0)\n"
    "      --pause MS            all ranks pause this long before each repeat, and -n is 1 (0)\n"
    "  -C, --report_cputime 0|1  time only the enqueueing (0)\n"
    "  -a, --average N           0 rank 0's time, 1 the mean, 2 the fastest, 3 the slowest (3)\n"
    "  -c, --check N             checked calls for each figure (1)\n"
    "  -N, --run_cycles N        run everything N times (1)\n"
    "      --floor 0|1           time a copy of each size too (1)\n"
    "  -T, --timeout SECONDS     give up on a step that takes longer (120)\n"
    "\n"
    "      --to FILE             the tuning file that tune writes or updates (ferry-tuning.txt)\n"
    "      --any-order 0|1       let tune choose algorithms that add in another order (0)\n"
    "\n"
    "      --json                print JSON in place of the table\n"
    "  -J, --output_file FILE    write JSON there, beside the table\n"
    "  -h, --help\n"
    "      --version\n";

struct options options = {
    .registration_bytes = 256 << 20,
    .library_count = 1,
    .warmups = -1,
    .repeats = 5,
    .checks = 1,
    .cycles = 1,
    .average = AVERAGE_SLOWEST,
    .floor = 1,
    .budget_ms = 10,
    .timeout_s = 120,
};

static struct {
    size_t first, last, step;
    bool has_first, has_last, has_step;
    int factor;
} range = {.step = 1 << 20, .factor = 1};

void usage_fail(const char *format, ...)
{
    char message[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof(message), format, arguments);
    va_end(arguments);
    fprintf(stderr, "ferry-bench: %s\n", message);
    exit(2);
}

int integer_parse(const char *what, const char *text, int least, int most)
{
    char *end = NULL;
    long value = strtol(text, &end, 10);
    if (end == text || *end || value < least || value > most)
        usage_fail("%s takes a whole number from %d to %d, not \"%s\"", what, least, most, text);
    return (int)value;
}

static size_t size_parse(const char *flag, const char *text)
{
    static const char units[] = "KkMmGg";
    char *end = NULL;
    double value = strtod(text, &end);
    const char *unit = *end ? strchr(units, *end) : NULL;
    if (unit)
        value *= (double)(1 << ((unit - units) / 2 + 1) * 10);
    if (end == text || end[unit != NULL] || !(value >= 0 && value <= (double)MAX_BYTES))
        usage_fail("%s takes a size up to 1024G, such as 4096, 64K or 1M, not \"%s\"", flag, text);
    return (size_t)value;
}

static void list_add(struct list *list, size_t item)
{
    if (list->count == MAX_LIST)
        usage_fail("that makes more than %d sizes or other choices; take larger steps", MAX_LIST);
    if (!list->items && !(list->items = malloc(MAX_LIST * sizeof(item))))
        usage_fail("out of memory");
    list->items[list->count++] = item;
}

static void list_add_all(struct list *list, int count)
{
    for (int i = 0; i < count; i++)
        list_add(list, (size_t)i);
}

static void list_default(struct list *list, size_t item)
{
    if (!list->count)
        list_add(list, item);
}

/* Adds the entry of a table that `word` names. `names` points at the first entry's name. */
static void name_add(struct list *list, const char *what, const char *word, const char *const *names,
                     size_t stride, int count)
{
    if (!strcmp(word, "all"))
        return list_add_all(list, count);
    char known[256] = "";
    for (int i = 0; i < count; i++) {
        const char *name = *(const char *const *)((const char *)names + (size_t)i * stride);
        if (!strcmp(word, name))
            return list_add(list, (size_t)i);
        snprintf(known + strlen(known), sizeof(known) - strlen(known), "%s, ", name);
    }
    usage_fail("unknown %s \"%s\"; use %sor all", what, word, known);
}

static void subject_add(__attribute__((unused)) const char *flag, const char *word)
{
    if (!strcmp(word, "init"))
        options.init = true;
    else if (!strcmp(word, "idle"))
        options.idle = true;
    else if (!strcmp(word, "tune"))
        options.tune = true;
    else if (!strcmp(word, "register"))
        options.registration = true;
    else if (!strcmp(word, "all"))
        list_add_all(&options.collectives, COLLECTIVE_SEND);
    else
        name_add(&options.collectives, "collective", word, &collectives->name, sizeof(*collectives),
                 COLLECTIVES);
}

static void type_add(__attribute__((unused)) const char *flag, const char *word)
{
    name_add(&options.types, "type", strcmp(word, "bf16") ? word : "bfloat16", &types->name, sizeof(*types),
             ncclNumTypes);
}

static void operator_add(__attribute__((unused)) const char *flag, const char *word)
{
    name_add(&options.operators, "operator", word, operator_names, sizeof(*operator_names), OPERATORS);
}

static void place_add(__attribute__((unused)) const char *flag, const char *word)
{
    static const char *const names[] = {"out", "in"};
    name_add(&options.places, "place", word, names, sizeof(*names), PLACES);
}

static void root_add(const char *flag, const char *word)
{
    list_add(&options.roots,
             strcmp(word, "all") ? (size_t)integer_parse(flag, word, 0, MAX_RANKS - 1) : ALL_ROOTS);
}

static void group_add(const char *flag, const char *word)
{
    list_add(&options.groups, (size_t)integer_parse(flag, word, 1, MAX_GROUP));
}

static void memory_add(const char *flag, const char *word)
{
    list_add(&options.memories, (size_t)integer_parse(flag, word, MEMORY_PLAIN, MEMORY_WINDOW));
}

static void size_add(const char *flag, const char *word)
{
    list_add(&options.sizes, size_parse(flag, word));
}

static void first_set(const char *flag, const char *word)
{
    range.first = size_parse(flag, word);
    range.has_first = true;
}

static void last_set(const char *flag, const char *word)
{
    range.last = options.registration_bytes = size_parse(flag, word);
    range.has_last = true;
}

static void step_set(const char *flag, const char *word)
{
    range.step = size_parse(flag, word);
    range.has_step = true;
    if (!range.step)
        usage_fail("%s must be at least 1", flag);
}

static void one_require(const char *flag, const char *word)
{
    if (strcmp(word, "1") != 0)
        usage_fail("%s must be 1, since each rank is a process; use --ranks", flag);
}

static void library_add(const char *flag, const char *word)
{
    if (!*word)
        usage_fail("%s takes a library's path, or mpi", flag);
    if (options.library_count == MAX_LIBRARIES)
        usage_fail("%s may be given %d times at most", flag, MAX_LIBRARIES - 1);
    options.libraries[options.library_count++].path = word;
}

static void setting_add(const char *flag, const char *word)
{
    struct library_choice *choice = &options.libraries[options.library_count - 1];
    const char *equals = strchr(word, '=');
    if (!equals || equals == word)
        usage_fail("%s takes NAME=VALUE, not \"%s\"", flag, word);
    if (choice->setting_count == MAX_LIBRARY_SETTINGS)
        usage_fail("%s may be given %d times for a library at most", flag, MAX_LIBRARY_SETTINGS);
    choice->settings[choice->setting_count].name = strndup(word, (size_t)(equals - word));
    choice->settings[choice->setting_count++].value = equals + 1;
}

static void json_path_set(__attribute__((unused)) const char *flag, const char *word)
{
    options.json_path = word;
}

static void tuning_path_set(const char *flag, const char *word)
{
    if (!*word)
        usage_fail("%s takes a file's path", flag);
    options.tuning_path = word;
}

/* The flags that take a value: a bounded integer, or one word or a list of them for a function. */
static const struct flag {
    char letter;
    const char *name;
    int *integer;
    int least, most;
    void (*word)(const char *flag, const char *word);
    void (*list)(const char *flag, const char *word);
} flags[] = {
    {0, "ranks", .integer = &options.ranks, 1, MAX_RANKS},
    {0, "nodes", .integer = &options.nodes, 1, MAX_RANKS},
    {0, "port", .integer = &options.port, 1, 65535},
    {0, "lib", .word = library_add},
    {0, "env", .word = setting_add},
    {'t', "nthreads", .word = one_require},
    {'g', "ngpus", .word = one_require},
    {'b', "minbytes", .word = first_set},
    {'e', "maxbytes", .word = last_set},
    {'i', "stepbytes", .word = step_set},
    {'f', "stepfactor", .integer = &range.factor, 1, MILLION},
    {0, "sizes", .list = size_add},
    {'d', "datatype", .list = type_add},
    {'o', "op", .list = operator_add},
    {'r', "root", .list = root_add},
    {0, "group", .list = group_add},
    {'R', "local_register", .list = memory_add},
    {0, "place", .list = place_add},
    {'u', "unalign", .integer = &options.unalign, 0, MILLION},
    {'n', "iters", .integer = &options.iterations, 1, MILLION},
    {'w', "warmup_iters", .integer = &options.warmups, 0, MILLION},
    {0, "repeats", .integer = &options.repeats, 1, MAX_REPEATS},
    {0, "budget", .integer = &options.budget_ms, 1, MILLION},
    {'G', "cudagraph", .integer = &options.graph_launches, 0, MILLION},
    {'z', "blocking", .integer = &options.blocking, 0, 1},
    {0, "late", .integer = &options.late_ms, 0, MILLION},
    {0, "pause", .integer = &options.pause_ms, 0, MILLION},
    {'C', "report_cputime", .integer = &options.cpu_time, 0, 1},
    {'a', "average", .integer = &options.average, AVERAGE_RANK_0, AVERAGE_SLOWEST},
    {'c', "check", .integer = &options.checks, 0, MILLION},
    {'N', "run_cycles", .integer = &options.cycles, 1, MILLION},
    {0, "floor", .integer = &options.floor, 0, 1},
    {'T', "timeout", .integer = &options.timeout_s, 1, MILLION},
    {'J', "output_file", .word = json_path_set},
    {0, "to", .word = tuning_path_set},
    {0, "any-order", .integer = &options.any_order, 0, 1},
};

/* The codes are what getopt_long() returns for flags without a letter. */
enum { FLAGS = sizeof(flags) / sizeof(*flags) };
enum { JSON = 256, VERSION, FIRST_CODE };

static int flag_code(int index)
{
    return flags[index].letter ? flags[index].letter : FIRST_CODE + index;
}

static void words_take(const char *flag, char *text, void (*take)(const char *flag, const char *word))
{
    for (const char *word; (word = strsep(&text, ","));)
        take(flag, word);
}

static void flag_take(const struct flag *flag, char *value)
{
    char name[32] = {'-', flag->letter};
    if (!flag->letter)
        snprintf(name, sizeof(name), "--%s", flag->name);
    if (flag->integer)
        *flag->integer = integer_parse(name, value, flag->least, flag->most);
    else if (flag->list)
        words_take(name, value, flag->list);
    else
        flag->word(name, value);
}

static void code_take(int code)
{
    if (code == '?')
        usage_fail("see --help");
    if (code == 'h' || code == VERSION) {
        fputs(code == 'h' ? usage : "ferry-bench " FERRY_VERSION "\n", stdout);
        exit(0);
    }
    options.json |= code == JSON;
    for (int i = 0; i < FLAGS; i++)
        if (code == flag_code(i))
            flag_take(&flags[i], optarg);
}

static void flags_parse(int argc, char **argv)
{
    struct option known[FLAGS + 4] = {
        [FLAGS] = {.name = "json", .val = JSON},
        {.name = "version", .val = VERSION},
        {.name = "help", .val = 'h'},
    };
    char letters[2 * FLAGS + 2] = "h", *end = letters + 1;
    for (int i = 0; i < FLAGS; i++) {
        known[i] = (struct option){flags[i].name, required_argument, NULL, flag_code(i)};
        if (flags[i].letter) {
            *end++ = flags[i].letter;
            *end++ = ':';
        }
    }
    argv[0] = "ferry-bench";
    for (int code; (code = getopt_long(argc, argv, letters, known, NULL)) != -1;)
        code_take(code);
    for (int i = optind; i < argc; i++)
        words_take(NULL, argv[i], subject_add);
}

/* An end that was not given is 32 MiB, or the other end where that would leave no sizes. */
static void sizes_complete(void)
{
    const size_t usual = 32 << 20;
    if (options.sizes.count && (range.has_first || (range.has_last && !options.registration)))
        usage_fail("give either --sizes or -b and -e");
    if (options.sizes.count)
        return;
    if (!range.has_last)
        range.last = range.first > usual ? range.first : usual;
    if (!range.has_first)
        range.first = range.last < usual ? range.last : usual;
    if (range.first > range.last)
        usage_fail("-b (%zu) is larger than -e (%zu)", range.first, range.last);
    for (size_t size = range.first; size <= range.last;) {
        list_add(&options.sizes, size);
        if (range.factor == 1)
            size += range.step;
        else
            size = size ? size * (size_t)range.factor : 1;
    }
}

static void tune_defaults_set(void)
{
    const size_t first = 1 << 10, last = 256 << 20;
    if (!options.collectives.count)
        list_add_all(&options.collectives, COLLECTIVE_SEND);
    if (!options.tuning_path)
        options.tuning_path = "ferry-tuning.txt";
    if (options.sizes.count)
        return;
    if (!range.has_first)
        range.first = range.has_last && range.last < first ? range.last : first;
    if (!range.has_last)
        range.last = range.first > last ? range.first : last;
    range.has_first = range.has_last = true;
    if (range.factor == 1 && !range.has_step)
        range.factor = 2;
}

void options_parse(int argc, char **argv)
{
    flags_parse(argc, argv);
    if (options.tune)
        tune_defaults_set();
    else if (options.tuning_path || options.any_order)
        usage_fail("--to and --any-order are for tune");
    if (!options.collectives.count && !options.init && !options.registration && !options.idle)
        usage_fail("name what to time, such as all_reduce; see --help");
    if (options.graph_launches && options.blocking)
        usage_fail("-z 1 waits for each call, which a graph (-G) cannot do");
    if (options.registration && !options.registration_bytes)
        usage_fail("register needs an -e of at least 1");
    if ((options.late_ms || options.pause_ms) && !options.iterations)
        options.iterations = 1;
    if (options.collectives.count)
        sizes_complete();
    list_default(&options.types, ncclFloat32);
    list_default(&options.operators, ncclSum);
    list_default(&options.roots, 0);
    list_default(&options.groups, 1);
    list_default(&options.memories, MEMORY_PLAIN);
    if (!options.places.count)
        list_add_all(&options.places, PLACES);
}

void options_fit_ranks(int ranks)
{
    bool all = false;
    for (int i = 0; i < options.roots.count; i++) {
        size_t root = options.roots.items[i];
        all |= root == ALL_ROOTS;
        if (root != ALL_ROOTS && root >= (size_t)ranks)
            usage_fail("-r is %zu, but the last rank is %d", root, ranks - 1);
    }
    if (all) {
        options.roots.count = 0;
        list_add_all(&options.roots, ranks);
    }
}

bool options_name_mpi(const struct library_choice *choice)
{
    return choice->path && !strcmp(choice->path, "mpi");
}
