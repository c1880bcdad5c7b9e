/* Part of every suite. Criterion's runner leaks when tests have different timeouts, so LeakSanitizer is
 * turned off in that one process. It still checks the processes that run the tests. */
#include <criterion/criterion.h>
#include <criterion/hooks.h>

static bool is_runner;

ReportHook(PRE_ALL)(struct criterion_test_set *tests)
{
    (void)tests;
    is_runner = true;
}

__attribute__((visibility("default"))) int __lsan_is_turned_off(void)
{
    return is_runner;
}
