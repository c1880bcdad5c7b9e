/* Assertions that work in a test's own process, in its ranks, and in their threads. Criterion's do not work
 * in a rank. A failure does not return, and its message carries the seed. */
#pragma once

#define CHECK(condition) ((condition) ? (void)0 : check_fail(__FILE__, __LINE__, "false: %s", #condition))
#define CHECKF(condition, ...) ((condition) ? (void)0 : check_fail(__FILE__, __LINE__, __VA_ARGS__))
#define CHECK_EQ(actual, expected)                                                                           \
    check_equal(__FILE__, __LINE__, #actual, (long long)(actual), (long long)(expected))
#define CHECK_CONTAINS(text, part) check_contains(__FILE__, __LINE__, text, part)
#define FAIL(...) check_fail(__FILE__, __LINE__, __VA_ARGS__)

__attribute__((noreturn, format(printf, 3, 4))) void check_fail(const char *file, int line,
                                                                const char *format, ...);
void check_equal(const char *file, int line, const char *what, long long actual, long long expected);
void check_contains(const char *file, int line, const char *text, const char *part);

/* Sends this process's failures to `report`, which must not return, instead of to Criterion. */
void check_redirect(void (*report)(const char *message));
