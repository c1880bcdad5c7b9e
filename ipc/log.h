/* Log lines, filtered and routed by NCCL_DEBUG, NCCL_DEBUG_SUBSYS and NCCL_DEBUG_FILE. */
#pragma once

#include <stdbool.h>

enum log_subsystem {
    LOG_INIT = 1 << 0,
    LOG_COLL = 1 << 1,
    LOG_P2P = 1 << 2,
    LOG_NET = 1 << 4,
    LOG_TUNING = 1 << 6,
    LOG_ENV = 1 << 7,
    LOG_ALLOC = 1 << 8,
    LOG_REG = 1 << 13,
};

/* Whether log_info() would write. Cheap enough for the path of a collective. */
bool log_enabled(enum log_subsystem subsystem);

/* Written from NCCL_DEBUG=INFO up. */
__attribute__((format(printf, 2, 3))) void log_info(enum log_subsystem subsystem, const char *format, ...);

/* Written from NCCL_DEBUG=WARN up. */
__attribute__((format(printf, 1, 2))) void log_warn(const char *format, ...);

/* Written to stderr whatever NCCL_DEBUG says: only for the few warnings that the manual promises. */
__attribute__((format(printf, 1, 2))) void log_always(const char *format, ...);

/* Hands later lines to `sink`, without their prefix. Call it before any thread starts. */
void log_divert(void (*sink)(bool warning, const char *text));

/* Names the release, from NCCL_DEBUG=VERSION up. The first settings_check() calls it. */
void log_version(void);

/*
 * Takes the numbers of the standard streams that the program has closed, so that no message lands in a socket
 * or memfd that is opened next. Reading or writing them still fails.
 */
void log_reserve_streams(void);
