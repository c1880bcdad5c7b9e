/* ferryctl's command line. */
#include <ctype.h>
#include <errno.h>
#include <getopt.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/ctl/ctl.h"
#include "ipc/version.h"

enum { EXIT_USAGE = 2 };

static const struct command *const commands[] = {
    &status_command, &comms_command,  &history_command,  &trace_command, &buffers_command,
    &nics_command,   &queues_command, &users_command,    &top_command,   &metrics_command,
    &doctor_command, &drain_command,  &settings_command, &run_command,   NULL,
};

__attribute__((format(printf, 1, 0))) static void complain(const char *format, va_list arguments)
{
    char text[2 * LOCATION_ERROR_BYTES];
    vsnprintf(text, sizeof text, format, arguments);
    fputs("ferryctl: ", stderr);
    text_print(stderr, text);
    fputc('\n', stderr);
}

void warn(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    complain(format, arguments);
    va_end(arguments);
}

void die(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    complain(format, arguments);
    va_end(arguments);
    exit(EXIT_FAILURE);
}

__attribute__((noreturn, format(printf, 1, 2))) static void usage_error(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    complain(format, arguments);
    va_end(arguments);
    fputs("`ferryctl --help` lists the commands and options.\n", stderr);
    exit(EXIT_USAGE);
}

static void help_print(void)
{
    puts("Usage: ferryctl COMMAND [OPTION]...\n"
         "       ferryctl history|trace [JOB] [OPTION]...\n"
         "       ferryctl run [--as FORM] -- PROGRAM [ARGUMENT]...\n"
         "Shows what this node's Ferry daemon knows.\n\nCommands:");
    for (const struct command *const *command = commands; *command; command++)
        printf("  %-14s %s\n", (*command)->name, (*command)->help);
    puts("\nOptions:\n"
         "  --json         print JSON\n"
         "  --pid PID      comms, buffers, queues: only those of this process\n"
         "  --comm ID      comms, buffers, queues: only those of this communicator\n"
         "  --socket PATH  ask this daemon, not the one that FERRY_RUNTIME_DIR and NCCL_HOSTID select\n"
         "  --patience S   comms: blame nobody for a wait that is shorter (default 1)\n"
         "  --interval S   top: seconds between views (default 1)\n"
         "  --count N      top: end after this many views\n"
         "  --timeout S    drain: fail after this many seconds\n"
         "  --as NAME      run: preload Ferry as nccl or as rccl, whatever the program needs\n"
         "  --help, --version\n\n"
         "JOB is the id of a job or of one of its communicators, a scheduler's job or step, or a pod.");
}

static uint64_t number_parse(const char *text, int base, uint64_t max, const char *complaint)
{
    char *end;
    errno = 0;
    uint64_t number = strtoull(text, &end, base);
    if (!isxdigit((unsigned char)*text) || *end || errno || number > max)
        usage_error("%s, not `%s`", complaint, text);
    return number;
}

static int64_t seconds_parse(const char *text, double min, const char *complaint)
{
    char *end;
    double seconds = strtod(text, &end);
    if (end == text || *end || !(seconds >= min && seconds <= 1e9))
        usage_error("%s, not `%s`", complaint, text);
    return (int64_t)(seconds * 1000 + 0.5);
}

static void option_parse(struct ctl_options *options, int option, const char *word)
{
    switch (option) {
    case 'j':
        options->json = true;
        break;
    case 'p':
        options->filter.has_pid = true;
        options->filter.pid = (int32_t)number_parse(optarg, 10, INT32_MAX, "--pid takes a process id");
        break;
    case 'c':
        options->filter.has_comm = true;
        options->filter.comm =
            number_parse(optarg, 16, UINT64_MAX, "--comm takes an id as `comms` prints it");
        break;
    case 's':
        options->socket = optarg;
        break;
    case 'i':
        options->interval_ms = seconds_parse(optarg, 0.01, "--interval takes seconds from 0.01 up");
        break;
    case 't':
        options->timeout_ms = seconds_parse(optarg, 0, "--timeout takes seconds");
        break;
    case 'w':
        options->patience_ms = seconds_parse(optarg, 0, "--patience takes seconds");
        break;
    case 'n':
        if (!(options->count = number_parse(optarg, 10, UINT64_MAX, "--count takes a number")))
            usage_error("--count takes a number from 1 up");
        break;
    case 'a':
        if (strcmp(optarg, "nccl") != 0 && strcmp(optarg, "rccl") != 0)
            usage_error("--as takes nccl or rccl, not `%s`", optarg);
        options->abi = *optarg == 'n' ? ABI_NCCL : ABI_RCCL;
        break;
    case 'h':
        help_print();
        exit(EXIT_SUCCESS);
    case 'V':
        printf("ferryctl %s (protocol %d)\n", FERRY_VERSION, PROTOCOL_VERSION);
        exit(EXIT_SUCCESS);
    case ':':
        usage_error("%s needs a value", word);
    default:
        if (optopt && strncmp(word, "--", 2) != 0)
            usage_error("unknown option `-%c`", optopt);
        usage_error("unknown option `%s`", word);
    }
}

static const struct command *command_find(const char *name)
{
    for (const struct command *const *command = commands; *command; command++)
        if (strcmp((*command)->name, name) == 0)
            return *command;
    usage_error("unknown command `%s`", name);
}

static void options_check(const struct ctl_options *options, const struct command *command)
{
    unsigned flags = command->flags;
    if (*options->arguments && !(flags & TAKES_PROGRAM))
        usage_error("unexpected argument `%s`", *options->arguments);
    if (!*options->arguments && flags & TAKES_PROGRAM)
        usage_error("`%s` needs a program", command->name);
    if ((options->filter.has_pid || options->filter.has_comm) && !(flags & TAKES_FILTERS))
        usage_error("`%s` takes neither --pid nor --comm", command->name);
    if ((options->interval_ms || options->count) && !(flags & TAKES_INTERVAL))
        usage_error("`%s` takes neither --interval nor --count", command->name);
    if (options->timeout_ms >= 0 && !(flags & TAKES_TIMEOUT))
        usage_error("`%s` does not take --timeout", command->name);
    if (options->patience_ms >= 0 && !(flags & TAKES_PATIENCE))
        usage_error("`%s` does not take --patience", command->name);
    if (options->abi && !(flags & TAKES_PROGRAM))
        usage_error("`%s` does not take --as", command->name);
    if (options->json && flags & TEXT_ONLY)
        usage_error("`%s` does not take --json", command->name);
    if (options->socket && flags & NO_SOCKET)
        usage_error("`%s` does not take --socket; FERRY_RUNTIME_DIR chooses a job's daemon", command->name);
}

int main(int argc, char **argv)
{
    static const struct option known[] = {
        {"json", no_argument, NULL, 'j'},           {"pid", required_argument, NULL, 'p'},
        {"comm", required_argument, NULL, 'c'},     {"socket", required_argument, NULL, 's'},
        {"interval", required_argument, NULL, 'i'}, {"count", required_argument, NULL, 'n'},
        {"timeout", required_argument, NULL, 't'},  {"patience", required_argument, NULL, 'w'},
        {"as", required_argument, NULL, 'a'},       {"help", no_argument, NULL, 'h'},
        {"version", no_argument, NULL, 'V'},        {0},
    };
    struct ctl_options options = {.filter = FERRY__QUERY__INIT, .timeout_ms = -1, .patience_ms = -1};
    const struct command *command = NULL;
    /* Options end at the second word, so that those of a program to run are left to it. */
    for (int option; (option = getopt_long(argc, argv, "-:h", known, NULL)) != -1;) {
        if (option == 1 && command && command->flags & TAKES_JOB && !options.job) {
            options.job = optarg;
            continue;
        }
        if (option == 1 && command) {
            optind--;
            break;
        }
        if (option == 1)
            command = command_find(optarg);
        else
            option_parse(&options, option, argv[optind - 1]);
    }
    if (!command && optind == argc)
        usage_error("no command was given");
    if (!command)
        command = command_find(argv[optind++]);
    if (command->flags & TAKES_JOB && !options.job && optind < argc)
        options.job = argv[optind++];
    options.arguments = argv + optind;
    options_check(&options, command);

    command->run(&options);
    if (fflush(stdout) != 0 || ferror(stdout))
        die("cannot write the output: %m");
    return EXIT_SUCCESS;
}
