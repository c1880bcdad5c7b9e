/* Zeroes, in a forked child, the variables that FORK_RESET lists. */
#include "ipc/fork.h"

#include <pthread.h>
#include <string.h>

/* The linker defines these around the section. */
__attribute__((visibility("hidden"))) extern struct fork_reset
    resets_begin[] __asm__("__start_ferry_fork_resets");
__attribute__((visibility("hidden"))) extern struct fork_reset
    resets_end[] __asm__("__stop_ferry_fork_resets");

static void variables_reset(void)
{
    for (const struct fork_reset *reset = resets_begin; reset != resets_end; reset++) {
        memcpy(reset->inherited, reset->address, reset->size);
        memset(reset->address, 0, reset->size);
    }
}

static void handler_install(void)
{
    pthread_atfork(NULL, NULL, variables_reset);
}

void fork_resets_install(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, handler_install);
}
