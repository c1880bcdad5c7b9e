/*
 * One rank of a job that checks every result, for tests that build against an installed Ferry.
 *
 *   rank FOLDER RANK NRANKS
 *
 * Rank 0 leaves the id in FOLDER, and the number of finished rounds in FOLDER/rounds. The job ends after a
 * round in which FOLDER/stop existed. A round registers, reduces and deregisters, and some make a
 * communicator too, unless FOLDER/no_splits exists.
 */
#include <err.h>
#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { COUNT = 16384, ROUNDS_PER_SPLIT = 4, PAUSE_US = 50000 };

#define CALL(call)                                                                                           \
    ((call) == ncclSuccess ? (void)0 : errx(1, "rank %d: %s: %s", rank, #call, ncclGetLastError(NULL)))

static int rank, ranks;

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

int main(int argc, char **argv)
{
    ncclComm_t comm;
    int *kept, round = 0;
    void *handle;
    if (argc != 4 || chdir(argv[1]) != 0)
        errx(2, "usage: rank FOLDER RANK NRANKS");
    rank = (int)strtol(argv[2], NULL, 10);
    ranks = (int)strtol(argv[3], NULL, 10);
    CALL(ncclCommInitRank(&comm, ranks, id_share(), rank));
    CALL(ncclMemAlloc((void **)&kept, sizeof *kept * 2 * COUNT));
    CALL(ncclCommRegister(comm, kept, sizeof *kept * 2 * COUNT, &handle));
    for (int stop = 0; !stop; usleep(PAUSE_US)) {
        char text[16];
        stop = access("stop", F_OK) == 0;
        round_run(comm, kept, round++);
        if (rank == 0)
            file_publish("rounds", text, (size_t)snprintf(text, sizeof text, "%d\n", round));
        CALL(ncclAllReduce(&stop, &stop, 1, ncclInt32, ncclMax, comm, NULL));
    }
    CALL(ncclCommDestroy(comm));
    printf("rank %d: all %d rounds were right\n", rank, round);
    return 0;
}
