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

/* Until when a change in the environment is seen. */
enum setting_reading {
    SETTING_READ_UNTIL_USE,
    SETTING_READ_UNTIL_INIT, /* ncclGetUniqueId uses it, and the first init may still see another value */
    SETTING_READ_ALWAYS,     /* by each call that makes an id or a communicator */
};

/* What NCCL makes of a number outside the range of an NCCL_ setting. */
enum setting_excess {
    SETTING_EXCESS_CLAMPED, /* for a switch, on */
    SETTING_EXCESS_IGNORED,
    SETTING_EXCESS_MASKED,   /* by `max`, as the field that it is stored in does */
    SETTING_EXCESS_CHANNELS, /* clamped, but -2 means unset */
};

struct setting_word {
    const char *word;
    long long value;
    bool unlisted; /* another spelling, left out of help and messages */
};

struct setting_row {
    const char *name;
    enum setting_type type;
    enum setting_reading reading;
    enum setting_excess excess;
    bool secret;                       /* its value is never logged or displayed */
    bool of_transport;                 /* a transport declares it, and ranks pass it to the daemon */
    const char *fallback;              /* the default as one would type it, or NULL */
    long long min, max;                /* of a number or size, or of seconds */
    const struct setting_word *words;  /* of a choice, set or filter; the last has no word */
    bool (*accepts)(const char *text); /* of text; NULL for any */
    const char *takes;                 /* what that accepts, in words that can follow "use" */
    const char *help;
};

extern const struct setting_row setting_rows[SETTING_COUNT];

/* Gives the order in which users see the settings: the transports' are merged in by name. */
void settings_list(enum setting list[SETTING_COUNT]);

/* The setting of that name, or -1. */
int setting_find(const char *name);

/* An invalid FERRY_ setting is an error. Any other invalid setting is a warning, since NCCL accepts it. */
bool setting_is_ferrys(const struct setting_row *row);

/* Returns whether all of `text` is valid. A set or filter with an unknown word still gives the bits of the
 * others; any other bad text leaves `value` alone. */
bool setting_parse(const struct setting_row *row, const char *text, long long *value);

/* Reads text that is not valid as NCCL does. Returns false, and leaves `value` alone, if NCCL ignores it. */
bool setting_parse_as_nccl(const struct setting_row *row, const char *text, long long *value);

/* Says what values the setting takes, in words that can follow "use". */
void setting_describe(const struct setting_row *row, char *text, size_t size);
