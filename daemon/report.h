/* Answers ferryctl. A user sees their own jobs, and root sees all. */
#pragma once

#include "daemon/client.h"

const char *report_serve(struct client *client, const Ferry__Query *query);
