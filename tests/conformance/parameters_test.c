/* NCCL's parameter calls give the settings that are in force. They need no communicator and no GPU. */
#include "tests/conformance/conformance.h"

#include <unistd.h>

static void settings_choose(void)
{
    setenv("NCCL_CONF_FILE", "/dev/null", 1);
    setenv("NCCL_DEBUG", "version", 1);
    setenv("NCCL_DEBUG_SUBSYS", "ALL", 1);
    setenv("NCCL_IB_HCA", "mlx5_1:2", 1);
    setenv("NCCL_MAX_CTAS", "300", 1);
    setenv("NCCL_IB_SL", "99999999999999999999", 1);
    setenv("NCCL_WIN_ENABLE", "0", 1);
    unsetenv("NCCL_IB_TIMEOUT");
    unsetenv("NCCL_DEBUG_FILE");
}

TestSuite(parameters, .init = settings_choose, .timeout = 60);

static ncclParamHandle_t handle_of(const char *key)
{
    ncclParamHandle_t handle = NULL;
    CHECK_NCCL(ncclParamBind(&handle, key));
    return handle;
}

static const char *text_of(const char *key)
{
    const char *text = NULL;
    int length = -1;
    CHECK_NCCL(ncclParamGetParameter(key, &text, &length));
    CHECK_EQ(length, strlen(text));
    return text;
}

#define CHECK_GETS(getter, type, key, expected)                                                              \
    do {                                                                                                     \
        type value = 77;                                                                                     \
        CHECK_NCCL(getter(handle_of(key), &value));                                                          \
        CHECK_EQ(value, expected);                                                                           \
    } while (0)

Test(parameters, numbers_come_in_any_type_that_holds_them)
{
    CHECK_GETS(ncclParamGetI8, int8_t, "NCCL_IB_SL", -1);
    CHECK_GETS(ncclParamGetU8, uint8_t, "NCCL_IB_TIMEOUT", 22);
    CHECK_GETS(ncclParamGetI16, int16_t, "NCCL_MAX_CTAS", 300);
    CHECK_GETS(ncclParamGetU16, uint16_t, "NCCL_WIN_ENABLE", 0);
    CHECK_GETS(ncclParamGetI32, int32_t, "NCCL_DEBUG", 1);
    CHECK_GETS(ncclParamGetU32, uint32_t, "NCCL_MAX_CTAS", 300);
    CHECK_GETS(ncclParamGetI64, int64_t, "NCCL_IB_SL", -1);
    CHECK_GETS(ncclParamGetU64, uint64_t, "NCCL_DEBUG_SUBSYS", UINT64_MAX);

    CHECK_REFUSED(ncclParamGetU8(handle_of("NCCL_MAX_CTAS"), &(uint8_t){0}), ncclInvalidArgument, "is 300");
    CHECK_REFUSED(ncclParamGetU64(handle_of("NCCL_IB_SL"), &(uint64_t){0}), ncclInvalidArgument, "is -1");
    CHECK_REFUSED(ncclParamGetI64(handle_of("NCCL_IB_HCA"), &(int64_t){0}), ncclInvalidArgument, "is text");
}

Test(parameters, text_is_what_is_in_force)
{
    const char *text = NULL;
    CHECK_NCCL(ncclParamGetStr(handle_of("NCCL_IB_HCA"), &text));
    cr_expect_str_eq(text, "mlx5_1:2");
    CHECK_REFUSED(ncclParamGetStr(handle_of("NCCL_MAX_CTAS"), &text), ncclInvalidArgument, "is a number");

    cr_expect_str_eq(text_of("NCCL_MAX_CTAS"), "300");
    cr_expect_str_eq(text_of("NCCL_IB_TIMEOUT"), "22");
    cr_expect_str_eq(text_of("NCCL_IB_SL"), "-1");
    cr_expect_str_eq(text_of("NCCL_DEBUG_FILE"), "");

    ncclParamHandle_t level = handle_of("NCCL_DEBUG");
    int32_t value = 0;
    setenv("NCCL_DEBUG", "WARN", 1);
    ncclResetDebugInit();
    CHECK_NCCL(ncclParamGetI32(level, &value));
    CHECK_EQ(value, 2);
}

Test(parameters, a_loose_value_is_given_as_it_counts)
{
    setenv("NCCL_IB_TC", "41;", 1);
    cr_expect_str_eq(text_of("NCCL_IB_TC"), "41");
}

Test(parameters, the_secret_is_hidden)
{
    const char *text = NULL;
    char raw[32];
    int length;

    cr_expect_str_eq(text_of("FERRY_COMM_SECRET"), "");
    setenv("FERRY_COMM_SECRET", "sesame", 1);
    cr_expect_str_eq(text_of("FERRY_COMM_SECRET"), "(hidden)");
    CHECK_NCCL(ncclParamGetStr(handle_of("FERRY_COMM_SECRET"), &text));
    cr_expect_str_eq(text, "(hidden)");
    CHECK_NCCL(ncclParamGet(handle_of("FERRY_COMM_SECRET"), raw, sizeof raw, &length));
    cr_expect_str_eq(raw, "(hidden)");
}

static int raw_length(const char *key, void *out, int room)
{
    int length = -1;
    CHECK_NCCL(ncclParamGet(handle_of(key), out, room, &length));
    return length;
}

Test(parameters, raw_values_have_their_kinds_size)
{
    char text[9];
    int64_t number = 0;
    int length = -1;

    CHECK_EQ(raw_length("NCCL_IB_HCA", text, sizeof text), 9);
    cr_expect_str_eq(text, "mlx5_1:2");
    CHECK_EQ(raw_length("NCCL_MAX_CTAS", &number, sizeof number), 8);
    CHECK_EQ(number, 300);
    CHECK_EQ(raw_length("NCCL_DEBUG", &number, sizeof number), 4);
    CHECK_EQ(raw_length("NCCL_WIN_ENABLE", &number, sizeof number), 1);
    CHECK_REFUSED(ncclParamGet(handle_of("NCCL_IB_HCA"), text, 8, &length), ncclInvalidArgument, "9 bytes");
    CHECK_EQ(length, 0);
}

Test(parameters, bad_arguments_are_named)
{
    ncclParamHandle_t handle = NULL, good = handle_of("NCCL_DEBUG");
    const char *text = "stale";
    int length = 1;

    CHECK_REFUSED(ncclParamBind(&handle, "NCCL_NONSENSE"), ncclInvalidArgument, "NCCL_NONSENSE");
    CHECK_REFUSED(ncclParamBind(&handle, NULL), ncclInvalidArgument, "key is NULL");
    CHECK_REFUSED(ncclParamBind(NULL, "NCCL_DEBUG"), ncclInvalidArgument, "out is NULL");
    CHECK_REFUSED(ncclParamGetI32(NULL, &length), ncclInvalidArgument, "ncclParamBind");
    CHECK_REFUSED(ncclParamGetI32((ncclParamHandle_t)((char *)good + 1), &length), ncclInvalidArgument,
                  "ncclParamBind");
    CHECK_REFUSED(ncclParamGetI32(good, NULL), ncclInvalidArgument, "out is NULL");
    CHECK_REFUSED(ncclParamGet(good, &length, 4, NULL), ncclInvalidArgument, "len is NULL");
    CHECK_REFUSED(ncclParamGetAllParameterKeys(NULL, &length), ncclInvalidArgument, "table is NULL");
    CHECK_REFUSED(ncclParamGetParameter("", &text, &length), ncclInvalidArgument, "not a setting");
    CHECK(!text && !length);
}

Test(parameters, every_key_binds_and_is_dumped)
{
    static char dump[64 * KIB] = "\n";
    const char **keys = NULL;
    int count = 0, out = dup(STDOUT_FILENO);
    FILE *file = tmpfile();

    CHECK(file && out >= 0 && dup2(fileno(file), STDOUT_FILENO) >= 0);
    ncclParamDumpAll();
    dup2(out, STDOUT_FILENO);
    CHECK(pread(fileno(file), dump + 1, sizeof dump - 2, 0) > 0);
    fclose(file);

    CHECK_NCCL(ncclParamGetAllParameterKeys(&keys, &count));
    CHECK(count > 40);
    for (int i = 0; i < count; i++) {
        char line[512];
        CHECK(i == 0 || handle_of(keys[i]) != handle_of(keys[i - 1]));
        snprintf(line, sizeof line, "\n%s=%s\n", keys[i], text_of(keys[i]));
        CHECK_CONTAINS(dump, line);
    }
}
