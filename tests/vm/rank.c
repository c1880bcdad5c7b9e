/*
 * One rank of a job that checks every result, for tests that build against an installed Ferry.
 *
 *   rank FOLDER RANK NRANKS [SECONDS]
 *
 * Rank 0 leaves the id in FOLDER, and the number of finished rounds in FOLDER/rounds. The job ends after a
 * round in which FOLDER/stop existed, or a rank had got SIGUSR1. A round registers, reduces and deregisters,
 * and some make a communicator too, unless FOLDER/no_splits exists. With SECONDS, rank 0 ends with a send,
 * which the last rank receives so much later.
 */
#include <err.h>
#include <nccl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { COUNT = 16384, ROUNDS_PER_SPLIT = 4, PAUSE_US = 50000 };

#define CALL(call)                                                                                           \
    ((call) == ncclSuccess ? (void)0 : errx(1, "rank %d: %s: %s", rank, #call, ncclGetLastError(NULL)))

static int rank, ranks;
static volatile sig_atomic_t warned;

static void on_warning(int number)
{
    warned = number;
}

static void file_publish(const char *name, const void *data, size_t size)
{
    FILE *file = fopen("partial", "w");
    if (!file || fwrite(data, size, 1, file) != 1 || fclose(file) != 0 || rename("partial", name) != 0)
        err(1, "cannot write %s", name);
}

static ncclUniqueId id_share(void)
{
    ncclUniqueId id;
    FILE *file;
    if (rank == 0) {
        CALL(ncclGetUniqueId(&id));
        file_publish("id", &id, sizeof id);
    }
    while (!(file = fopen("id", "r")))
        usleep(PAUSE_US);
    if (fread(&id, sizeof id, 1, file) != 1 || fclose(file) != 0)
        errx(1, "cannot read the id");
    return id;
}

static void sum_check(ncclComm_t comm, int *in, int *out, int round)
{
    for (int i = 0; i < COUNT; i++) {
        in[i] = (rank + 1) * (i + round);
        out[i] = -1;
    }
    CALL(ncclAllReduce(in, out, COUNT, ncclInt32, ncclSum, comm, NULL));
    for (int i = 0; i < COUNT; i++)
        if (out[i] != ranks * (ranks + 1) / 2 * (i + round))
            errx(1, "rank %d, round %d: element %d is %d", rank, round, i, out[i]);
}

/* `kept` stays registered all along. */
static void round_run(ncclComm_t comm, int *kept, int round)
{
    static int plain[COUNT];
    int *fresh;
    void *handle;
    CALL(ncclMemAlloc((void **)&fresh, sizeof plain));
    CALL(ncclCommRegister(comm, fresh, sizeof plain, &handle));
    sum_check(comm, kept, kept + COUNT, round);
    sum_check(comm, fresh, plain, round + 1);
    CALL(ncclCommDeregister(comm, handle));
    CALL(ncclMemFree(fresh));
    if (round % ROUNDS_PER_SPLIT == 0 && access("no_splits", F_OK) != 0) {
        ncclComm_t child;
        CALL(ncclCommSplit(comm, 0, rank, &child, NULL));
        sum_check(child, plain, kept, round + 2);
        CALL(ncclCommDestroy(child));
    }
}

static void late_send_check(ncclComm_t comm, int *data, unsigned seconds)
{
    for (int i = 0; i < COUNT; i++)
        data[i] = rank == 0 ? i : -1;
    if (rank == 0)
        CALL(ncclSend(data, COUNT, ncclInt32, ranks - 1, comm, NULL));
    if (rank != ranks - 1)
        return;
    sleep(seconds);
    CALL(ncclRecv(data, COUNT, ncclInt32, 0, comm, NULL));
    for (int i = 0; i < COUNT; i++)
        if (data[i] != i)
            errx(1, "rank %d: element %d of the late send is %d", rank, i, data[i]);
}

int main(int argc, char **argv)
{
    ncclComm_t comm;
    int *kept, round = 0;
    void *handle;
    if (argc < 4 || argc > 5 || chdir(argv[1]) != 0)
        errx(2, "usage: rank FOLDER RANK NRANKS [SECONDS]");
    signal(SIGUSR1, on_warning);
    rank = (int)strtol(argv[2], NULL, 10);
    ranks = (int)strtol(argv[3], NULL, 10);
    CALL(ncclCommInitRank(&comm, ranks, id_share(), rank));
    CALL(ncclMemAlloc((void **)&kept, sizeof *kept * 2 * COUNT));
    CALL(ncclCommRegister(comm, kept, sizeof *kept * 2 * COUNT, &handle));
    for (int stop = 0; !stop; usleep(PAUSE_US)) {
        char text[16];
        stop = warned || access("stop", F_OK) == 0;
        round_run(comm, kept, round++);
        if (rank == 0)
            file_publish("rounds", text, (size_t)snprintf(text, sizeof text, "%d\n", round));
        CALL(ncclAllReduce(&stop, &stop, 1, ncclInt32, ncclMax, comm, NULL));
    }
    if (argc == 5)
        late_send_check(comm, kept, (unsigned)strtol(argv[4], NULL, 10));
    CALL(ncclCommDestroy(comm));
    printf("rank %d: all %d rounds were right\n", rank, round);
    return 0;
}
