/* What is logged and where, and the text that is kept for ncclGetLastError(). */
#include <criterion/criterion.h>
#include <errno.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "ipc/log.h"
#include "libclient/runtime/error.h"
#include "tests/settings/home.h"

static void capture_start(void)
{
    home_enter();
    output_capture();
}

TestSuite(log, .init = capture_start, .fini = home_leave, .timeout = 30);

static void each_level_log(void)
{
    log_version();
    log_warn("a warning");
    log_info(LOG_INIT, "a note");
}

Test(log, each_level_adds_to_the_last)
{
    each_level_log();
    cr_expect_str_empty(file_get("out"));

    char version[64];
    snprintf(version, sizeof version, "NCCL version %d.%d.%d+ferry", NCCL_MAJOR, NCCL_MINOR, NCCL_PATCH);
    variable_set("NCCL_DEBUG", "VERSION");
    each_level_log();
    expect_has(file_get("out"), version);
    expect_lacks(file_get("out"), "a warning");

    variable_set("NCCL_DEBUG", "WARN");
    each_level_log();
    expect_has(file_get("out"), "NCCL WARN a warning\n");
    expect_lacks(file_get("out"), "a note");

    variable_set("NCCL_DEBUG", "INFO");
    each_level_log();
    expect_has(file_get("out"), "NCCL INFO a note\n");
    cr_expect_str_empty(file_get("err"));
}

Test(log, subsystems)
{
    variable_set("NCCL_DEBUG", "INFO");
    cr_expect(log_enabled(LOG_INIT) && log_enabled(LOG_ENV) && !log_enabled(LOG_REG));
    variable_set("NCCL_DEBUG_SUBSYS", "reg,GRAPH,unheard-of,Net");
    cr_expect(!log_enabled(LOG_INIT) && log_enabled(LOG_NET) && log_enabled(LOG_REG));
    variable_set("NCCL_DEBUG_SUBSYS", "^INIT,COLL");
    cr_expect(!log_enabled(LOG_INIT) && !log_enabled(LOG_COLL) && log_enabled(LOG_REG));
    variable_set("NCCL_DEBUG_SUBSYS", "ALL");
    cr_expect(log_enabled(LOG_ALLOC));
}

static pid_t child_log(const char *text)
{
    pid_t child = fork();
    if (child == 0) {
        log_warn("%s", text);
        _exit(0);
    }
    cr_assert_eq(waitpid(child, NULL, 0), child);
    return child;
}

Test(log, file_name_has_host_and_pid)
{
    variable_set("NCCL_DEBUG", "WARN");
    variable_set("NCCL_DEBUG_FILE", "%h.%p.%%.%x.%");
    log_warn("from the parent");
    pid_t child = child_log("from the child");

    char host[HOST_NAME_MAX + 1], path[128];
    gethostname(host, sizeof host);
    host[strcspn(host, ".")] = '\0';
    snprintf(path, sizeof path, "%s.%d.%%.%%x.%%", host, getpid());
    expect_has(file_get(path), "from the parent");
    expect_lacks(file_get(path), "from the child");
    snprintf(path, sizeof path, "%s.%d.%%.%%x.%%", host, child);
    expect_has(file_get(path), "from the child");
    cr_expect_str_empty(file_get("out"));
}

Test(log, shared_file_loses_only_the_last_run)
{
    file_put("log", "the last run\n");
    variable_set("NCCL_DEBUG", "WARN");
    variable_set("NCCL_DEBUG_FILE", "log");
    log_warn("from the parent");
    child_log("from the child");
    expect_lacks(file_get("log"), "the last run");
    expect_has(file_get("log"), "from the parent");
    expect_has(file_get("log"), "from the child");
}

Test(log, unwritable_file_falls_back_to_stdout)
{
    variable_set("NCCL_DEBUG", "WARN");
    variable_set("NCCL_DEBUG_FILE", "absent/log");
    log_warn("a warning");
    expect_has(file_get("err"), "NCCL_DEBUG_FILE: cannot open absent/log: No such file");
    expect_has(file_get("out"), "a warning");
}

Test(log, long_line_is_cut_but_ended)
{
    errno = EDOM;
    log_always("%9000d", 1);
    cr_expect_eq(errno, EDOM);
    const char *text = file_get("err");
    cr_expect_eq(strchr(text, '\n'), text + strlen(text) - 1);
}

Test(log, reset_rereads_the_environment)
{
    cr_assert_not(log_enabled(LOG_REG));
    setenv("NCCL_DEBUG", "INFO", 1);
    setenv("NCCL_DEBUG_SUBSYS", "REG", 1);
    setenv("NCCL_DEBUG_FILE", "log", 1);
    cr_assert_not(log_enabled(LOG_REG));
    ncclResetDebugInit();
    log_info(LOG_REG, "a note");
    expect_has(file_get("log"), "a note");
}

static void *error_raise(void *unused)
{
    error_set(ncclInvalidArgument, "root %d is out of range", 7);
    return unused;
}

Test(log, last_error_is_process_wide_and_silent)
{
    cr_expect_str_empty(ncclGetLastError(NULL));
    pthread_t thread;
    cr_assert_eq(pthread_create(&thread, NULL, error_raise, NULL), 0);
    pthread_join(thread, NULL);
    cr_expect_str_eq(ncclGetLastError(NULL), "root 7 is out of range");
    cr_expect_str_empty(file_get("out"));
    cr_expect_str_empty(file_get("err"));
}

Test(log, system_error_names_the_limit)
{
    cr_assert_eq(setrlimit(RLIMIT_NOFILE, &(struct rlimit){200, 200}), 0);
    errno = EMFILE;
    cr_expect_eq(error_from_errno("cannot open %s", "it"), ncclSystemError);
    expect_has(ncclGetLastError(NULL), "cannot open it: Too many open files (RLIMIT_NOFILE is 200");
}

Test(log, each_result_has_its_own_phrase)
{
    for (ncclResult_t first = ncclSuccess; first <= ncclNumResults; first++)
        for (ncclResult_t second = ncclSuccess; second < first; second++)
            cr_expect_str_neq(ncclGetErrorString(first), ncclGetErrorString(second));
    cr_expect_str_eq(ncclGetErrorString((ncclResult_t)-1), ncclGetErrorString(ncclNumResults));
}
