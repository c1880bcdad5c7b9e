/* A setting's value with its source, for code that shows settings and does not act on them. */
#pragma once

#include <stdatomic.h>

#include "ipc/settings_table.h"

enum value_state {
    VALUE_EMPTY,
    VALUE_GOOD,
    VALUE_TOLERATED, /* invalid, but NCCL accepts it: a warning */
    VALUE_BAD,       /* of a FERRY_ setting: an error */
    VALUE_NO_EQUALS, /* the same, for a line without `=` */
};

struct setting_value {
    enum value_state state;
    long long number;
    const char *text;  /* what is in force, as one would type it; NULL if that is the default */
    const char *typed; /* what the source said */
    const char *origin;
    char digits[24]; /* holds `text` where that differs from `typed` */
    atomic_bool reported;
    struct setting_value *older; /* the one made before, of any setting */
};

static inline bool value_fails_init(const struct setting_value *value)
{
    return value->state == VALUE_BAD || value->state == VALUE_NO_EQUALS;
}

/* Returns the current value without fixing it. Never NULL. */
struct setting_value *setting_peek(enum setting setting);

/* `text`, or a placeholder if it is a secret. Every value that is logged or displayed passes through this. */
const char *setting_shown(enum setting setting, const char *text);

/* Logs the value, or warns of it, unless that has been done. */
void setting_report(enum setting setting);

/* Has the next settings_check() report the conf files and the unknown names again. */
void settings_report_reset(void);
