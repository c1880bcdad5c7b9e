/* Formats a failed assertion and hands it to Criterion, or to the job that this process is a rank of. */
#include "tests/support/check.h"

#include "tests/support/random.h"

#include <criterion/criterion.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void (*redirected)(const char *message);

void check_redirect(void (*report)(const char *message))
{
    redirected = report;
}

void check_fail(const char *file, int line, const char *format, ...)
{
    char message[8192];
    int used = snprintf(message, sizeof(message), "%s:%d: ", file, line);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message + used, sizeof(message) - (size_t)used, format, arguments);
    va_end(arguments);
    if (redirected)
        redirected(message);
    cr_assert_fail("%s\n(TEST_SEED=%" PRIu64 ")", message, random_seed());
    abort();
}

void check_equal(const char *file, int line, const char *what, long long actual, long long expected)
{
    if (actual != expected)
        check_fail(file, line, "%s is %lld, not %lld", what, actual, expected);
}

void check_contains(const char *file, int line, const char *text, const char *part)
{
    if (!text || !strstr(text, part))
        check_fail(file, line, "\"%s\" is missing from: %s", part, text ? text : "(null)");
}
