/* How a setting is declared, and how its text becomes a number. */
#pragma once

#include "ipc/settings.h"

enum setting_type {
    SETTING_TYPE_TEXT,
    SETTING_TYPE_SWITCH,
    SETTING_TYPE_NUMBER,
    SETTING_TYPE_SIZE,
    SETTING_TYPE_SECONDS,
    SETTING_TYPE_PORTS,
    SETTING_TYPE_CHOICE,
    SETTING_TYPE_SET,
    SETTING_TYPE_FILTER, /* a set, or after ^ its complement */
};

struct setting_word {
    const char *word;
    long long value;
    bool unlisted; /* another spelling, left out of help and messages */
};

struct setting_row {
    const char *name;
    enum setting_type type;
    bool lenient;         /* a bad value is a warning: jobs that run with it under NCCL must still run */
    const char *fallback; /* the default as one would type it, or NULL */
    long long min, max;   /* of a number or size, or of seconds */
    const struct setting_word *words; /* of a choice, set or filter; the last has no word */
    const char *help;
};

extern const struct setting_row setting_rows[SETTING_COUNT];

/* Returns whether all of `text` is valid. A set or filter with an unknown word still gives the bits of the
 * others; any other bad text leaves `value` alone. */
bool setting_parse(const struct setting_row *row, const char *text, long long *value);

/* Says what values the setting takes, in words that can follow "use". */
void setting_describe(const struct setting_row *row, char *text, size_t size);
