/* Runs a test in a scratch folder that is also its home, with no settings and its output kept in files. */
#pragma once

void home_enter(void);
void home_leave(void);

/* Sends stdout and stderr to the files "out" and "err" until home_leave(). */
void output_capture(void);

void file_put(const char *path, const char *text);

/* The file's text, or "" if it does not exist. It lasts until the next call. */
const char *file_get(const char *path);

/* Sets the variable and reads all settings again. */
void variable_set(const char *name, const char *value);

/* What settings_check() says, or "" if it passes. It lasts until the next call. */
const char *settings_complaint(void);

#define expect_has(text, part) cr_expect(strstr((text), (part)), "no \"%s\" in \"%s\"", (part), (text))
#define expect_lacks(text, part) cr_expect(!strstr((text), (part)), "\"%s\" in \"%s\"", (part), (text))
