/* NCCL's parameter calls, answered from the table of settings. A handle is a row of that table. */
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "ipc/settings_value.h"
#include "libclient/runtime/error.h"

static ncclResult_t key_find(const char *call, const char *key, enum setting *found)
{
    REQUIRE_NOT_NULL(call, key);
    int setting = setting_find(key);
    if (setting < 0)
        return error_set(ncclInvalidArgument, "%s: key %.100s is not a setting of Ferry's", call, key);
    *found = (enum setting)setting;
    return ncclSuccess;
}

static ncclResult_t handle_find(const char *call, ncclParamHandle_t handle, const void *out,
                                enum setting *found)
{
    uintptr_t offset = (uintptr_t)handle - (uintptr_t)setting_rows;

    if (offset >= sizeof setting_rows || offset % sizeof *setting_rows)
        return error_set(ncclInvalidArgument, "%s: h %p is not from ncclParamBind", call, (void *)handle);
    *found = (enum setting)(offset / sizeof *setting_rows);
    REQUIRE_NOT_NULL(call, out);
    return ncclSuccess;
}

static bool is_text(enum setting setting)
{
    return setting_rows[setting].type == SETTING_TYPE_TEXT;
}

/* Reading a parameter does not fix the setting, so the program can still change it. */
static const struct setting_value *value_in_force(enum setting setting)
{
    setting_refresh(setting);
    return setting_peek(setting);
}

/* The value as text, in the form that a user would set it. */
static const char *text_in_force(enum setting setting)
{
    const char *text = value_in_force(setting)->text, *fallback = setting_rows[setting].fallback;

    return text ? setting_shown(setting, text) : fallback ? fallback : "";
}

ncclResult_t ncclParamBind(ncclParamHandle_t *out, const char *key)
{
    enum setting setting = 0;

    REQUIRE_NOT_NULL(__func__, out);
    TRY(key_find(__func__, key, &setting));
    *out = (ncclParamHandle_t)&setting_rows[setting];
    return ncclSuccess;
}

struct integer_type {
    int64_t least;
    uint64_t most;
};

/* A filter is 64 bits, which may all be set. */
static ncclResult_t integer_get(const char *call, ncclParamHandle_t handle, const void *out,
                                struct integer_type type, long long *value)
{
    enum setting setting = 0;

    TRY(handle_find(call, handle, out, &setting));
    const struct setting_row *row = &setting_rows[setting];
    if (is_text(setting))
        return error_set(ncclInvalidArgument, "%s: %s is text; use ncclParamGetStr", call, row->name);
    *value = value_in_force(setting)->number;
    bool negative = *value < 0 && row->type != SETTING_TYPE_FILTER;
    if (negative ? *value < type.least : (uint64_t)*value > type.most)
        return error_set(ncclInvalidArgument, "%s: %s is %lld, which that type cannot hold", call, row->name,
                         *value);
    return ncclSuccess;
}

/* NOLINTBEGIN(bugprone-macro-parentheses): `type` is a type */
#define INTEGER_GETTER(name, type, least, most)                                                              \
    ncclResult_t name(ncclParamHandle_t h, type *out)                                                        \
    {                                                                                                        \
        long long value = 0;                                                                                 \
        TRY(integer_get(__func__, h, out, (struct integer_type){least, most}, &value));                      \
        *out = (type)value;                                                                                  \
        return ncclSuccess;                                                                                  \
    }
/* NOLINTEND(bugprone-macro-parentheses) */

INTEGER_GETTER(ncclParamGetI8, int8_t, INT8_MIN, INT8_MAX)
INTEGER_GETTER(ncclParamGetI16, int16_t, INT16_MIN, INT16_MAX)
INTEGER_GETTER(ncclParamGetI32, int32_t, INT32_MIN, INT32_MAX)
INTEGER_GETTER(ncclParamGetI64, int64_t, INT64_MIN, INT64_MAX)
INTEGER_GETTER(ncclParamGetU8, uint8_t, 0, UINT8_MAX)
INTEGER_GETTER(ncclParamGetU16, uint16_t, 0, UINT16_MAX)
INTEGER_GETTER(ncclParamGetU32, uint32_t, 0, UINT32_MAX)
INTEGER_GETTER(ncclParamGetU64, uint64_t, 0, UINT64_MAX)

ncclResult_t ncclParamGetStr(ncclParamHandle_t h, const char **out)
{
    enum setting setting = 0;

    TRY(handle_find(__func__, h, out, &setting));
    if (!is_text(setting))
        return error_set(ncclInvalidArgument, "%s: %s is a number; ncclParamGetParameter gives it as text",
                         __func__, setting_rows[setting].name);
    *out = text_in_force(setting);
    return ncclSuccess;
}

static ncclResult_t bytes_give(const void *value, size_t size, void *out, int room, int *length)
{
    *length = 0;
    if (room < 0 || (size_t)room < size)
        return error_set(ncclInvalidArgument, "ncclParamGet: maxLen is %d, and the value has %zu bytes", room,
                         size);
    memcpy(out, value, size);
    *length = (int)size;
    return ncclSuccess;
}

/* The sizes are those of NCCL's own parameters of each kind: a bool, an enum, or 64 bits. */
ncclResult_t ncclParamGet(ncclParamHandle_t h, void *out, int maxLen, int *len)
{
    enum setting setting = 0;

    TRY(handle_find(__func__, h, out, &setting));
    REQUIRE_NOT_NULL(__func__, len);
    const char *text = text_in_force(setting);
    int64_t number = value_in_force(setting)->number;
    switch (setting_rows[setting].type) {
    case SETTING_TYPE_TEXT:
        return bytes_give(text, strlen(text) + 1, out, maxLen, len);
    case SETTING_TYPE_SWITCH:
        return bytes_give(&(bool){number}, sizeof(bool), out, maxLen, len);
    case SETTING_TYPE_CHOICE:
        return bytes_give(&(int32_t){(int32_t)number}, sizeof(int32_t), out, maxLen, len);
    default:
        return bytes_give(&number, sizeof number, out, maxLen, len);
    }
}

ncclResult_t ncclParamGetParameter(const char *key, const char **value, int *valueLen)
{
    enum setting setting = 0;

    REQUIRE_NOT_NULL(__func__, value);
    REQUIRE_NOT_NULL(__func__, valueLen);
    *value = NULL;
    *valueLen = 0;
    TRY(key_find(__func__, key, &setting));
    *value = text_in_force(setting);
    *valueLen = (int)strlen(*value);
    return ncclSuccess;
}

static const char *keys[SETTING_COUNT];

static void keys_list(void)
{
    for (enum setting setting = 0; setting < SETTING_COUNT; setting++)
        keys[setting] = setting_rows[setting].name;
}

ncclResult_t ncclParamGetAllParameterKeys(const char ***table, int *tableLen)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    REQUIRE_NOT_NULL(__func__, table);
    REQUIRE_NOT_NULL(__func__, tableLen);
    pthread_once(&once, keys_list);
    *table = keys;
    *tableLen = SETTING_COUNT;
    return ncclSuccess;
}

void ncclParamDumpAll(void)
{
    for (enum setting setting = 0; setting < SETTING_COUNT; setting++) {
        const struct setting_row *row = &setting_rows[setting];
        char accepted[256];
        setting_describe(row, accepted, sizeof accepted);
        printf("%s=%s\n    %s\n    Takes %s. Default: %s.\n", row->name, text_in_force(setting), row->help,
               accepted, row->fallback ? row->fallback : "unset");
    }
    fflush(stdout);
}
