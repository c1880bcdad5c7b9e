/* A child that is forked while other threads are inside the library can use it afresh. */
#include "tests/conformance/conformance.h"

#include <pthread.h>
#include <stdatomic.h>
#include <sys/wait.h>
#include <unistd.h>

TestSuite(forks, .timeout = TEST_SECONDS);

enum { FORKS = 60, CHILD_SECONDS = 30 };

static atomic_bool done;

static void error_make(void)
{
    CHECK_EQ(ncclCommCount(NULL, &(int){0}), ncclInvalidArgument);
    CHECK(*ncclGetLastError(NULL));
}

static void communicator_use(void)
{
    ncclUniqueId id;
    ncclComm_t comm;
    ncclWindow_t window;
    int *buffer;
    CHECK_NCCL(ncclGetUniqueId(&id));
    CHECK_NCCL(ncclCommInitRank(&comm, 1, id, 0));
    CHECK_NCCL(ncclMemAlloc((void **)&buffer, 4 * KIB));
    CHECK_NCCL(ncclCommWindowRegister(comm, buffer, 4 * KIB, &window, 0));
    buffer[0] = 7, buffer[1] = 0;
    CHECK_NCCL(ncclAllReduce(buffer, buffer + 1, 1, ncclInt32, ncclSum, comm, NULL));
    CHECK_EQ(buffer[1], 7);
    CHECK_NCCL(ncclCommWindowDeregister(comm, window));
    CHECK_NCCL(ncclMemFree(buffer));
    CHECK_NCCL(ncclCommDestroy(comm));
}

static void *repeat(void *uses_communicators)
{
    while (!done)
        (uses_communicators ? communicator_use : error_make)();
    return NULL;
}

static void children_fork(struct rank *rank)
{
    pthread_t threads[2];
    communicator_use();
    for (size_t i = 0; i < LENGTH(threads); i++)
        CHECK(!pthread_create(&threads[i], NULL, repeat, i ? rank : NULL));
    for (int round = 0, status; round < FORKS; round++) {
        pid_t child = fork();
        if (child == 0) {
            alarm(CHILD_SECONDS);
            error_make();
            communicator_use();
            _exit(0);
        }
        CHECK(child > 0 && waitpid(child, &status, 0) == child);
        CHECKF(status == 0, "child %d hung or failed, with wait status %#x", round, status);
    }
    done = true;
    for (size_t i = 0; i < LENGTH(threads); i++)
        CHECK(!pthread_join(threads[i], NULL));
}

Test(forks, a_child_finds_no_lock_held)
{
    SKIP_ON_GPU("a GPU's runtime does not work in a forked child");
#ifdef __SANITIZE_ADDRESS__
    cr_skip_test("the sanitizer's allocator can itself be locked in a forked child");
#endif
    CHECK(!setenv("NCCL_DEBUG", "WARN", 1) && !setenv("NCCL_DEBUG_FILE", "/dev/null", 1));
    job_run_on(1, 1, children_fork, NULL);
}
