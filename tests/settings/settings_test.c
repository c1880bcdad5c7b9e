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
        {"NCCL_MAX_CTAS", "0", "from 1"},
        {"NCCL_MAX_CTAS", "8 16", "whole number"},
        {"NCCL_P2P_DISABLE", "maybe", "0 or 1"},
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
    variable_set("NCCL_ALGO", "Ring");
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
    variable_set("NCCL_ALGO", "Ring");
    variable_set("NCCL_DEBUG", "info");
    cr_expect_str_empty(settings_complaint());
    expect_has(file_get("out"), "NCCL_ALGO in the environment is ignored");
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
