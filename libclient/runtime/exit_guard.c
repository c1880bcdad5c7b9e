/* Makes exit() wait until the library's threads have left the GPU runtime, and keeps them out. */
#include "libclient/runtime/exit_guard.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "libclient/runtime/cause.h"

/* A call such as hipFree() may be waiting for a kernel of the application's that never ends. */
enum { LONGEST_WAIT_SECONDS = 5 };

static pthread_rwlock_t in_runtime = PTHREAD_RWLOCK_INITIALIZER;
static atomic_bool exiting;
static pid_t owner;
static _Thread_local bool adopted;

static void exit_begin(void)
{
    struct timespec deadline;

    /* A forked child has none of the threads. */
    if (getpid() != owner)
        return;
    exiting = true;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += LONGEST_WAIT_SECONDS;
    pthread_rwlock_timedwrlock(&in_runtime, &deadline);
}

void exit_guard_install(void)
{
    owner = getpid();
    atexit(exit_begin);
}

/* A thread that starts during exit() works for a call that the application makes then. */
void exit_guard_adopt_thread(void)
{
    adopted = !exiting;
}

bool exit_guard_enter(void)
{
    return !adopted || (!exiting && pthread_rwlock_tryrdlock(&in_runtime) == 0) ||
           cause_set(ncclSystemError, "the process is exiting");
}

void exit_guard_leave(void)
{
    if (adopted)
        pthread_rwlock_unlock(&in_runtime);
}
