/* The mode `tune`: times each way to run each collective, and writes the fastest to a tuning file. */
#pragma once

/* Before the ranks start: completes the options, or exits if they make no sense or the file cannot be
 * written. */
void tune_prepare(void);

void tune_run(void *stream);
