/* What the checks of `ferryctl doctor` share. */
#pragma once

#include "daemon/ctl/ctl.h"

enum verdict { VERDICT_OK, VERDICT_WARNING, VERDICT_ERROR };

/* Reports one finding. Only one that is ok has no `remedy`. */
__attribute__((format(printf, 4, 5))) void finding(const char *check, enum verdict verdict,
                                                   const char *remedy, const char *format, ...);

void gpus_check(void);
