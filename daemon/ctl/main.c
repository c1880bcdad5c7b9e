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
    &status_command, &comms_command, &buffers_command,  &nics_command,
    &queues_command, &users_command, &settings_command, NULL};

__attribute__((format(printf, 1, 0))) static void complain(const char *format, va_list arguments)
{
    char text[2 * PLACE_FAULT_BYTES];
    vsnprintf(text, sizeof text, format, arguments);
    fputs("ferryctl: ", stderr);
    text_print(stderr, text);
    fputc('\n', stderr);
}

void die(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    complain(format, arguments);
    va_end(arguments);
    exit(EXIT_FAILURE);
}

__attribute__((noreturn, format(printf, 1, 2))) static void misuse(const char *format, ...)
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
    puts("Usage: ferryctl COMMAND [OPTION]...\nShows what this node's Ferry daemon knows.\n\nCommands:");
    for (const struct command *const *command = commands; *command; command++)
        printf("  %-14s %s\n", (*command)->name, (*command)->help);
    puts("\nOptions:\n"
         "  --json         print JSON\n"
         "  --pid PID      comms, buffers, queues: only those of this process\n"
         "  --comm ID      comms, buffers, queues: only those of this communicator\n"
         "  --socket PATH  ask this daemon, not the one that FERRY_RUNTIME_DIR and NCCL_HOSTID select\n"
         "  --help, --version");
}

static uint64_t number_parse(const char *text, int base, uint64_t most, const char *complaint)
{
    char *end;
    errno = 0;
    uint64_t number = strtoull(text, &end, base);
    if (!isxdigit((unsigned char)*text) || *end || errno || number > most)
        misuse("%s, not `%s`", complaint, text);
    return number;
}

static void option_take(struct options *options, int option, const char *word)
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
    case 'h':
        help_print();
        exit(EXIT_SUCCESS);
    case 'V':
        printf("ferryctl %s (protocol %d)\n", FERRY_VERSION, PROTOCOL_VERSION);
        exit(EXIT_SUCCESS);
    case ':':
        misuse("%s needs a value", word);
    default:
        if (optopt && strncmp(word, "--", 2) != 0)
            misuse("unknown option `-%c`", optopt);
        misuse("unknown option `%s`", word);
    }
}

static const struct command *command_find(const char *name)
{
    for (const struct command *const *command = commands; *command; command++)
        if (strcmp((*command)->name, name) == 0)
            return *command;
    misuse("unknown command `%s`", name);
}

int main(int argc, char **argv)
{
    static const struct option known[] = {
        {"json", no_argument, NULL, 'j'},
        {"pid", required_argument, NULL, 'p'},
        {"comm", required_argument, NULL, 'c'},
        {"socket", required_argument, NULL, 's'},
        {"help", no_argument, NULL, 'h'},
        {"version", no_argument, NULL, 'V'},
        {0},
    };
    struct options options = {.filter = FERRY__QUERY__INIT};
    for (int option; (option = getopt_long(argc, argv, ":h", known, NULL)) != -1;)
        option_take(&options, option, argv[optind - 1]);
    if (optind == argc)
        misuse("no command was given");
    const struct command *command = command_find(argv[optind]);
    if (optind + 1 < argc)
        misuse("unexpected argument `%s`", argv[optind + 1]);
    if (!command->filters && (options.filter.has_pid || options.filter.has_comm))
        misuse("`%s` takes neither --pid nor --comm", command->name);

    command->run(&options);
    if (fflush(stdout) != 0 || ferror(stdout))
        die("cannot write the output: %m");
    return EXIT_SUCCESS;
}
