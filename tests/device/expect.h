/* What the programs of this folder share. Usage: PROGRAM SCENARIO NODES, with NODES as for ranks_run(). */
#pragma once

#include <vector>

#include "docs/examples/device/example.h"

enum { WORDS = 4096 };

/* What a kernel gets: a window of WORDS zeros, and a word for the line of an expectation that failed. */
struct KernelArgs {
    ncclDevComm comm;
    ncclSymPtr<uint64_t> words;
    uint64_t *failed_line;
};

#define EXPECT(condition) ((condition) ? (void)0 : (void)(*args.failed_line = __LINE__))

struct Fixture {
    Rank &rank;
    Window window;
    KernelArgs args;

    /* The window comes first, so GIN has to take up one that exists already. */
    Fixture(Rank &own, const ncclDevCommRequirements &requirements) : rank(own)
    {
        std::vector<uint64_t> zeros(WORDS + 1);

        window_open(rank, zeros.data(), zeros.size() * sizeof(uint64_t), &window);
        NCCL_OK(ncclDevCommCreate(rank.comm, &requirements, &args.comm));
        args.words = window.handle;
        args.failed_line = (uint64_t *)window.memory + WORDS;
    }

    void check()
    {
        uint64_t line;

        rank_wait(rank);
        rank_copy(rank, &line, args.failed_line, sizeof line);
        REQUIRE(!line, "rank %d: the kernel's expectation on line %d failed", rank.index, (int)line);
    }

    void close()
    {
        NCCL_OK(ncclDevCommDestroy(rank.comm, &args.comm));
        window_close(rank, window);
    }
};

struct Scenario {
    const char *name;
    void (*body)(Rank &rank);
};

inline int scenarios_main(int argc, char **argv, std::initializer_list<Scenario> scenarios)
{
    for (const Scenario &scenario : scenarios)
        if (argc == 3 && strcmp(argv[1], scenario.name) == 0)
            return ranks_run(argv[2], scenario.body) ? 0 : 1;
    fprintf(stderr, "usage: %s SCENARIO NODES\n", argv[0]);
    return 2;
}
