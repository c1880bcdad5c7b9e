/* What rank 0 prints: tables, JSON or both, a row at a time. On other ranks these calls do nothing. */
#pragma once

#include "tests/bench/timing.h"

struct cell {
    struct timing timing;
    double estimate_us; /* Ferry's own, or 0 */
    bool checked;
    size_t wrong; /* over all ranks */
};

struct row {
    struct shape shape;
    struct cell cells[MAX_LIBRARIES][PLACES];
    double floor_seconds; /* 0 if it was not timed */
};

/* A cost other than a collective's, for each library. */
struct figure {
    const char *key, *label;
    double values[MAX_LIBRARIES];
};

/* Comes before any library is loaded. With --json, what libraries print then goes to stderr. */
void report_open(void);
void report_title(void);
/* Starts a table with the row's collective and memory. */
void report_heading(const struct shape *shape);
void report_row(const struct row *row);
void report_figures(const char *mode, const struct figure *figures, int count);
void report_summary(size_t wrong);
/* Leaves the JSON well formed. Any thread may call it, also in the middle of a run. */
void report_close(void);
