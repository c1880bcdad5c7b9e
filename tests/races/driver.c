/*
 * Takes the place of Criterion's runner under ThreadSanitizer, where that one cannot serve: its sandbox maps
 * memory at a random address that the sanitizer has reserved, and each test's process has a second thread,
 * so the sanitizer would stop checking the ranks that it forks.
 *
 * Tests run one at a time, each in a child. It knows --tap=FILE and CRITERION_TEST_PATTERN.
 */
#include <criterion/criterion.h>
#include <fnmatch.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { EXIT_SKIPPED = 77 };

/* The linker's names for the bounds of the sections that Test() and TestSuite() fill. */
extern const struct criterion_test *tests[] __asm__("__start_cr_tst");
extern const struct criterion_test *tests_end[] __asm__("__stop_cr_tst");
extern const struct criterion_suite *suites[] __asm__("__start_cr_sts");
extern const struct criterion_suite *suites_end[] __asm__("__stop_cr_sts");

/* So that there is such a section in every program. */
TestSuite(driver);

static const struct criterion_test_extra_data *of_test, *of_suite;
static int verdict = EXIT_SUCCESS;
static FILE *tap;

static void fixture_run(void (*fixture)(void))
{
    if (fixture)
        fixture();
}

void criterion_internal_test_setup(void)
{
    alarm((unsigned)(of_test->timeout > 0 ? of_test->timeout : of_suite->timeout));
    fixture_run(of_suite->init);
    fixture_run(of_test->init);
}

void criterion_internal_test_main(void (*fn)(void))
{
    fn();
}

void criterion_internal_test_teardown(void)
{
    static bool begun;
    if (!begun) {
        begun = true;
        fixture_run(of_test->fini);
        fixture_run(of_suite->fini);
    }
    exit(verdict);
}

void criterion_send_assert(struct criterion_assert_stats *stats)
{
    fprintf(stderr, "%s:%u: %s\n", stats->file, stats->line, stats->message);
    verdict = EXIT_FAILURE;
}

void cri_asserts_passed_incr(void)
{
}

void criterion_continue_test(void)
{
}

void criterion_abort_test(void)
{
    criterion_internal_test_teardown();
    abort();
}

void criterion_skip_test(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fprintf(tap, "ok - %s # SKIP ", of_test->identifier_);
    vfprintf(tap, format, arguments);
    fputc('\n', tap);
    va_end(arguments);
    verdict = verdict == EXIT_SUCCESS ? EXIT_SKIPPED : verdict;
    criterion_abort_test();
}

__attribute__((noreturn)) static void child_run(const struct criterion_test *test)
{
    static const struct criterion_test_extra_data none;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    of_test = test->data;
    of_suite = &none;
    for (const struct criterion_suite **suite = suites; suite < suites_end; suite++)
        if (strcmp((*suite)->name, test->category) == 0)
            of_suite = (*suite)->data;
    test->test();
    abort();
}

static bool test_run(const struct criterion_test *test)
{
    int status = -1;
    fflush(NULL);
    pid_t child = fork();
    if (child == 0)
        child_run(test);
    for (pid_t ended = 0; ended >= 0 && ended != child;)
        ended = wait(&status);
    if (WIFEXITED(status) && WEXITSTATUS(status) == EXIT_SKIPPED)
        return true;
    bool passed = child > 0 && status == 0;
    fprintf(tap, "%s - %s", passed ? "ok" : "not ok", test->data->identifier_);
    if (WIFSIGNALED(status))
        fprintf(tap, " (%s)", WTERMSIG(status) == SIGALRM ? "timed out" : strsignal(WTERMSIG(status)));
    fputc('\n', tap);
    return passed;
}

/* It adopts the daemons that tests leave, and waits for them: one may yet be writing a report. */
int main(int argc, char **argv)
{
    const char *pattern = getenv("CRITERION_TEST_PATTERN");
    tap = argc == 2 && strncmp(argv[1], "--tap=", 6) == 0 ? fopen(argv[1] + 6, "ae") : stdout;
    if (!tap || (argc > 1 && tap == stdout)) {
        fprintf(stderr, "usage: %s [--tap=WRITABLE_FILE]\n", argv[0]);
        return 2;
    }
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    bool passed = true;
    for (const struct criterion_test **test = tests; test < tests_end; test++)
        if (!pattern || fnmatch(pattern, (*test)->data->identifier_, FNM_EXTMATCH) == 0)
            passed &= test_run(*test);
    fflush(tap);
    while (wait(NULL) > 0)
        ;
    return passed ? EXIT_SUCCESS : EXIT_FAILURE;
}
