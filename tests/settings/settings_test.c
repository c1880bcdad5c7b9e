/* Values as people type them, the order of the sources, and what is said about mistakes. */
#include <criterion/criterion.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "ipc/settings_table.h"
#include "tests/settings/home.h"

TestSuite(settings, .init = home_enter, .fini = home_leave, .timeout = 30);

Test(settings, defaults)
{
    cr_expect_eq(setting_int(SETTING_FERRY_BACKEND), BACKEND_AUTO);
    cr_expect_eq(setting_int(SETTING_FERRY_ERROR_GRACE), 10000);
    cr_expect_eq(setting_int(SETTING_NCCL_CUMEM_ENABLE), 1);
    cr_expect_eq(setting_int(SETTING_NCCL_P2P_DISABLE), 0);
    cr_expect_not(setting_is_set(SETTING_NCCL_CUMEM_ENABLE));
    cr_expect_null(setting_text(SETTING_FERRY_RUNTIME_DIR));
    cr_expect_str_empty(settings_complaint());
}

Test(settings, good_values)
{
    static const struct {
        enum setting setting;
        const char *text;
        long long value;
    } cases[] = {
        {SETTING_FERRY_BACKEND, "hip", BACKEND_HIP},
        {SETTING_FERRY_BACKEND, " Host\r", BACKEND_HOST},
        {SETTING_FERRY_BACKEND, "\"CUDA\"", BACKEND_CUDA},
        {SETTING_FERRY_REQUIRE, "rdma, P2P,", REQUIRE_RDMA | REQUIRE_P2P},
        {SETTING_FERRY_ERROR_GRACE, "0", 0},
        {SETTING_FERRY_ERROR_GRACE, "1.001", 1001},
        {SETTING_FERRY_ERROR_GRACE, "30s", 30000},
        {SETTING_FERRY_ERROR_GRACE, "250 ms", 250},
        {SETTING_FERRY_PACKET_BYTES, "0", 0},
        {SETTING_FERRY_PACKET_BYTES, "64k", 65536},
        {SETTING_FERRY_PACKET_BYTES, "1.5 MiB", 1572864},
        {SETTING_FERRY_PACKET_BYTES, "0x100", 256},
        {SETTING_NCCL_MAX_CTAS, "+16", 16},
        {SETTING_NCCL_P2P_DISABLE, "True", 1},
        {SETTING_NCCL_P2P_DISABLE, "yes", 1},
        {SETTING_NCCL_P2P_DISABLE, "-2", 1},
        {SETTING_NCCL_WIN_ENABLE, "OFF", 0},
        {SETTING_NCCL_WIN_ENABLE, "'0'", 0},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        variable_set(setting_rows[cases[i].setting].name, cases[i].text);
        cr_expect_eq(setting_int(cases[i].setting), cases[i].value, "%s", cases[i].text);
        cr_expect(setting_is_set(cases[i].setting));
        cr_expect_str_empty(settings_complaint());
    }
}

Test(settings, bad_values_are_named)
{
    static const char *const cases[][3] = {
        {"FERRY_BACKEND", "rocm", "auto, hip, cuda, host"},
        {"FERRY_REQUIRE", "rdma,nvlink", "rdma, gdr, p2p"},
        {"FERRY_ERROR_GRACE", "-1", "seconds"},
        {"FERRY_ERROR_GRACE", "nan", "seconds"},
        {"FERRY_ERROR_GRACE", "1,5", "0.5"},
        {"FERRY_PACKET_BYTES", "64X", "64K"},
        {"FERRY_PACKET_BYTES", "0.5", "bytes"},
        {"FERRY_PACKET_BYTES", "99999999999999999999G", "1073741824"},
        {"FERRY_PROGRESS_THREADS", "0", "from 1"},
        {"FERRY_PROGRESS_THREADS", "8 16", "whole number"},
        {"FERRY_EARLY_LAUNCH", "maybe", "0 or 1"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        variable_set(cases[i][0], cases[i][1]);
        for (int part = 0; part < 3; part++)
            expect_has(settings_complaint(), cases[i][part]);
        variable_set(cases[i][0], "");
    }
}

Test(settings, conf_file_as_people_write_it)
{
    file_put(".nccl.conf", "\xef\xbb\xbf"
                           "FERRY_BACKEND = Host\r\n"
                           "# NCCL_P2P_DISABLE=1\r\n"
                           "\r\n"
                           "  export\tNCCL_MAX_CTAS=\"8\"  # fewer blocks\r"
                           "FERRY_RUNTIME_DIR='/a #b' # c\n"
                           "NCCL_DEBUG_FILE= # none\n"
                           "nccl_hostid=a#b=c");
    cr_expect_eq(setting_int(SETTING_FERRY_BACKEND), BACKEND_HOST);
    cr_expect_eq(setting_int(SETTING_NCCL_P2P_DISABLE), 0);
    cr_expect_eq(setting_int(SETTING_NCCL_MAX_CTAS), 8);
    cr_expect_str_eq(setting_text(SETTING_FERRY_RUNTIME_DIR), "/a #b");
    cr_expect_null(setting_text(SETTING_NCCL_DEBUG_FILE));
    cr_expect_str_eq(setting_text(SETTING_NCCL_HOSTID), "a#b=c");
    cr_expect_str_empty(settings_complaint());
}

Test(settings, first_source_wins)
{
    file_put(".rccl.conf", "NCCL_HOSTID=rccl\nNCCL_MAX_CTAS=3\n");
    file_put(".nccl.conf", "NCCL_HOSTID=nccl\nNCCL_HOSTID=again\n");
    file_put("named", "NCCL_HOSTID=named\n");
    cr_expect_str_eq(setting_text(SETTING_NCCL_HOSTID), "nccl");
    cr_expect_eq(setting_int(SETTING_NCCL_MAX_CTAS), 3);

    variable_set("NCCL_CONF_FILE", "named");
    cr_expect_str_eq(setting_text(SETTING_NCCL_HOSTID), "named");
    cr_expect_not(setting_is_set(SETTING_NCCL_MAX_CTAS));

    variable_set("NCCL_HOSTID", "environment");
    cr_expect_str_eq(setting_text(SETTING_NCCL_HOSTID), "environment");
    variable_set("NCCL_HOSTID", "");
    cr_expect_null(setting_text(SETTING_NCCL_HOSTID));
}

Test(settings, bad_line_is_located)
{
    file_put(".rccl.conf", "# settings\r\n\r\nFERRY_BACKEND: host\r\n");
    expect_has(settings_complaint(), ".rccl.conf:3");
    expect_has(settings_complaint(), "FERRY_BACKEND=VALUE");
}

Test(settings, unreadable_files_are_reported)
{
    output_capture();
    variable_set("NCCL_CONF_FILE", "/dev/zero");
    cr_expect_str_empty(settings_complaint());
    expect_has(file_get("err"), "save it as UTF-8");

    variable_set("NCCL_DEBUG", "WARN");
    variable_set("NCCL_CONF_FILE", "absent");
    cr_expect_str_empty(settings_complaint());
    expect_has(file_get("out"), "absent is ignored: No such file");
}

Test(settings, misspelt_name_warns_once)
{
    output_capture();
    variable_set("NCCL_BUFFSIZE", "4194304");
    variable_set("FERRY_RUNTIMEDIR", "/a");
    cr_expect_str_empty(settings_complaint());
    cr_expect_str_empty(settings_complaint());
    const char *warnings = file_get("err");
    expect_has(warnings,
               "FERRY_RUNTIMEDIR in the environment is not a setting; the nearest is FERRY_RUNTIME_DIR");
    cr_expect_eq(strchr(warnings, '\n'), strrchr(warnings, '\n'));
    cr_expect_str_empty(file_get("out"));
}

Test(settings, info_lists_what_is_used_and_ignored)
{
    output_capture();
    variable_set("NCCL_BUFFSIZE", "4194304");
    variable_set("NCCL_DEBUG", "info");
    cr_expect_str_empty(settings_complaint());
    expect_has(file_get("out"), "NCCL_BUFFSIZE in the environment is ignored");
    expect_has(file_get("out"), "NCCL_DEBUG set by the environment to info");
    cr_expect_str_empty(file_get("err"));
}

Test(settings, bad_log_level_only_warns)
{
    output_capture();
    variable_set("NCCL_DEBUG", "loud");
    cr_expect_str_empty(settings_complaint());
    expect_has(file_get("err"), "NCCL_DEBUG=loud");
}

Test(settings, loose_values_get_one_warning_and_count_as_in_nccl)
{
    static const struct {
        enum setting setting;
        const char *typed, *counts_as; /* NULL if it is ignored */
    } cases[] = {
        {SETTING_NCCL_P2P_DISABLE, "NVL", "0"},
        {SETTING_NCCL_P2P_DISABLE, "1;", "1"},
        {SETTING_NCCL_P2P_DISABLE, "2x", NULL},
        {SETTING_NCCL_WIN_ENABLE, "enabled", "0"},
        {SETTING_NCCL_IB_DISABLE, "2x", "1"},
        {SETTING_NCCL_COMM_BLOCKING, "7up", NULL},
        {SETTING_NCCL_MAX_CTAS, "0", NULL},
        {SETTING_NCCL_MAX_CTAS, "8 16", "8"},
        {SETTING_NCCL_MAX_CTAS, "2.5", "2"},
        {SETTING_NCCL_MIN_CTAS, "-1", NULL},
        {SETTING_NCCL_MAX_NCHANNELS, "0", "1"},
        {SETTING_NCCL_MAX_NCHANNELS, "-2", NULL},
        {SETTING_NCCL_MIN_NRINGS, "-1", "0"},
        {SETTING_NCCL_IB_GID_INDEX, "0x3,", "3"},
        {SETTING_NCCL_IB_GID_INDEX, "-5", "-1"},
        {SETTING_NCCL_IB_TIMEOUT, "022s", "18"},
        {SETTING_NCCL_IB_TIMEOUT, "99999999999999999999", NULL},
        {SETTING_NCCL_IB_RETRY_CNT, "-1", "2147483647"},
        {SETTING_NCCL_IB_QPS_PER_CONNECTION, "256", "128"},
        {SETTING_NCCL_IB_SL, "19", "3"},
        {SETTING_NCCL_IB_TC, "362", "106"},
        {SETTING_NCCL_IB_ADDR_RANGE, "10.0.0.0/33", NULL},
        {SETTING_NCCL_GIN_TYPE, "proxy", "0"},
        {SETTING_NCCL_L1_SHARED_MEMORY_CARVEOUT, "101", NULL},
        {SETTING_NCCL_SOCKET_FAMILY, "ipv4", NULL},
        {SETTING_NCCL_SOCKET_IFNAME, "1", NULL},
        {SETTING_NCCL_SOCKET_IFNAME, "=,", NULL},
    };
    output_capture();
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        const struct setting_row *row = &setting_rows[cases[i].setting];
        const char *text = cases[i].counts_as ? cases[i].counts_as : row->fallback;
        size_t before = strlen(file_get("err"));
        variable_set(row->name, cases[i].typed);
        for (int check = 0; check < 2; check++)
            cr_expect_str_empty(settings_complaint());
        cr_expect_eq(setting_is_set(cases[i].setting), cases[i].counts_as != NULL, "%s", cases[i].typed);
        cr_expect_eq(setting_int(cases[i].setting), text ? strtoll(text, NULL, 10) : 0, "%s", cases[i].typed);

        const char *warnings = file_get("err") + before;
        expect_has(warnings, row->name);
        expect_has(warnings, cases[i].counts_as ? "counts as" : "is ignored");
        cr_expect_eq(strchr(warnings, '\n'), strrchr(warnings, '\n'), "%s", warnings);
        variable_set(row->name, "");
    }
}

Test(settings, no_value_of_an_nccl_setting_fails_init)
{
    static const char *const texts[] = {"?", "-7", "1e99", "nan", "4294967296000", "${UNSET}"};
    output_capture();
    for (int setting = 0; setting < SETTING_COUNT; setting++) {
        const struct setting_row *row = &setting_rows[setting];
        for (size_t i = 0; !setting_is_ferrys(row) && i < sizeof texts / sizeof *texts; i++) {
            variable_set(row->name, texts[i]);
            cr_expect_str_empty(settings_complaint());
            long long number = setting_int(setting);
            if (row->type == SETTING_TYPE_NUMBER && setting_is_set(setting))
                cr_expect(number >= row->min && number <= row->max, "%s=%s", row->name, texts[i]);
        }
        unsetenv(row->name);
    }
}

Test(settings, an_nccl_line_without_a_sign_is_skipped)
{
    output_capture();
    file_put(".nccl.conf", "NCCL_MAX_CTAS 4\nNCCL_MAX_CTAS=8\n");
    cr_expect_str_empty(settings_complaint());
    cr_expect_eq(setting_int(SETTING_NCCL_MAX_CTAS), 8);
    expect_has(file_get("err"), ".nccl.conf:1 has no `=`");
}

Test(settings, warn_lists_what_is_ignored_on_one_line)
{
    output_capture();
    file_put(".nccl.conf", "NCCL_BUFFSIZE=1\nRCCL_MSCCL_ENABLE=0\nNCCL_IB_TC=41\n");
    variable_set("NCCL_BUFFSIZE", "4194304");
    variable_set("NCCL_NET_GDR_LEVEL", "PIX");
    variable_set("NCCL_DEBUG", "WARN");
    for (int check = 0; check < 2; check++)
        cr_expect_str_empty(settings_complaint());
    const char *line = strstr(file_get("out"), "these settings are ignored");
    cr_assert(line);
    cr_expect_str_eq(line, "these settings are ignored: NCCL_BUFFSIZE, RCCL_MSCCL_ENABLE\n");

    setenv("NCCL_NTHREADS", "64", 1);
    cr_expect_str_empty(settings_complaint());
    expect_has(file_get("out"), "ignored: NCCL_NTHREADS\n");
    cr_expect_str_empty(file_get("err"));
}

Test(settings, the_secret_is_not_logged)
{
    output_capture();
    file_put(".nccl.conf", "FERRY_COMM_SECRT=sesame\n");
    variable_set("NCCL_DEBUG", "INFO");
    variable_set("FERRY_COMM_SECRET", "sesame");
    cr_expect_str_empty(settings_complaint());
    cr_expect_str_eq(setting_text(SETTING_FERRY_COMM_SECRET), "sesame");
    expect_has(file_get("out"), "FERRY_COMM_SECRET set by the environment to (hidden)");
    expect_lacks(file_get("out"), "sesame");
    expect_lacks(file_get("err"), "sesame");
}

Test(settings, the_first_use_fixes_a_setting)
{
    file_put(".nccl.conf", "NCCL_MAX_CTAS=2\nNCCL_MIN_CTAS=1\n");
    setenv("NCCL_MIN_CTAS", "7", 1);
    cr_expect_str_empty(settings_complaint());
    setenv("NCCL_MAX_CTAS", "3", 1);
    unsetenv("NCCL_MIN_CTAS");
    settings_refresh();
    cr_expect_eq(setting_int(SETTING_NCCL_MAX_CTAS), 3);
    cr_expect_eq(setting_int(SETTING_NCCL_MIN_CTAS), 1);
    setenv("NCCL_MAX_CTAS", "4", 1);
    settings_refresh();
    cr_expect_eq(setting_int(SETTING_NCCL_MAX_CTAS), 3);
}

static void uncached_expect(const char *list, bool max_follows, bool min_follows)
{
    variable_set("NCCL_NO_CACHE", list);
    for (int round = 0; round < 2; round++) {
        static const char *const names[] = {"NCCL_MAX_CTAS", "NCCL_MIN_CTAS", "NCCL_HOSTID",
                                            "FERRY_ERROR_GRACE"};
        for (size_t at = 0; at < sizeof names / sizeof *names; at++)
            setenv(names[at], round ? "4" : "3", 1);
        settings_refresh();
        cr_expect_eq(setting_int(SETTING_NCCL_MAX_CTAS), 3 + (round && max_follows), "with %s", list);
        cr_expect_eq(setting_int(SETTING_NCCL_MIN_CTAS), 3 + (round && min_follows), "with %s", list);
        cr_expect_str_eq(setting_text(SETTING_NCCL_HOSTID), "3");
        cr_expect_eq(setting_int(SETTING_FERRY_ERROR_GRACE), 3000);
    }
}

Test(settings, nccl_no_cache_names_those_that_follow_the_environment)
{
    uncached_expect("NCCL_CROSS_NIC, NCCL_MAX_CTAS,NCCL_MIN_CTA,FERRY_ERROR_GRACE", true, false);
    uncached_expect("all", true, true);
    uncached_expect(",", false, false);
}

Test(settings, some_are_read_until_init_and_some_always)
{
    static const char *const texts[] = {"first", "second", "third"};
    for (int i = 0; i < 3; i++) {
        setenv("NCCL_SOCKET_IFNAME", texts[i], 1);
        setenv("NCCL_COMM_ID", texts[i], 1);
        (i ? settings_note_init : settings_refresh)();
        cr_expect_str_eq(setting_text(SETTING_NCCL_SOCKET_IFNAME), texts[i ? 1 : 0]);
        cr_expect_str_eq(setting_text(SETTING_NCCL_COMM_ID), texts[i]);
    }
}

Test(settings, a_bad_value_can_be_corrected)
{
    setenv("FERRY_ERROR_GRACE", "soon", 1);
    expect_has(settings_complaint(), "FERRY_ERROR_GRACE");
    cr_expect_eq(setting_int(SETTING_FERRY_ERROR_GRACE), 10000);
    setenv("FERRY_ERROR_GRACE", "2", 1);
    cr_expect_str_empty(settings_complaint());
    cr_expect_eq(setting_int(SETTING_FERRY_ERROR_GRACE), 2000);
}

static void *hostid_read(void *unused)
{
    (void)unused;
    return (void *)setting_text(SETTING_NCCL_HOSTID);
}

Test(settings, threads_share_one_reading)
{
    setenv("NCCL_HOSTID", "first", 1);
    pthread_t threads[8];
    void *texts[8];
    for (int i = 0; i < 8; i++)
        cr_assert_eq(pthread_create(&threads[i], NULL, hostid_read, NULL), 0);
    for (int i = 0; i < 8; i++)
        pthread_join(threads[i], &texts[i]);
    setenv("NCCL_HOSTID", "second", 1);
    for (int i = 0; i < 8; i++)
        cr_expect_eq(texts[i], setting_text(SETTING_NCCL_HOSTID));
    settings_reload();
    cr_expect_str_eq(texts[0], "first");
}
