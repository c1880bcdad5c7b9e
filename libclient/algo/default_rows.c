/*
 * The built-in rows of the selection table. None has an algorithm that reorders sums, so a node's results are
 * the same at every size.
 *
 * The rows for `memory` were measured, on one Hopper GPU and on CPUs. The others come from a model, in which
 * a further exchange costs as much as 700 KiB of a GPU's traffic on NVSwitch, 150 KiB on each link of a mesh,
 * and 64 KiB on PCIe.
 */
#include "libclient/algo/select.h"

#define K 1024ull
#define M (1024 * K)
#define INF UINT64_MAX
#define MOST LIMIT_LOCAL_RANKS

/* Where no row names a protocol, the size of each message to a peer decides: see select_choice(). */
#define ANY TUNING_PROTOCOL_ANY
#define LL TUNING_PROTOCOL_LL
#define SIMPLE TUNING_PROTOCOL_SIMPLE

enum {
    ALL = TUNING_ANY_LINKS,
    FAST = 1 << LINK_SWITCH | 1 << LINK_MESH,
    PCIE = 1 << LINK_PCIE,
    SLOW = 1 << LINK_PCIE | 1 << LINK_HOST,
};

/* Each row takes the sizes up to its own that earlier rows have left. */
#define ROW(arch, links, first_rank_count, last_rank_count, kind, up_to, algorithm, protocol, channels)      \
    {0,         arch,     links,   {first_rank_count, last_rank_count}, OPERATION_##kind, {0, up_to},        \
     algorithm, protocol, channels}

/* clang-format off */
const struct tuning_row default_rows[] = {
    /* A CPU reads at most 16 KiB from its peers to spare an exchange. */
    ROW("cpu", ALL,   2,  2,    ALL_REDUCE,     128 * K, "oneshot", ANY,    0),
    ROW("cpu", ALL,   3,  3,    ALL_REDUCE,     8 * K,   "oneshot", ANY,    0),
    ROW("cpu", ALL,   4,  5,    ALL_REDUCE,     4 * K,   "oneshot", ANY,    0),
    ROW("cpu", ALL,   6,  9,    ALL_REDUCE,     2 * K,   "oneshot", ANY,    0),
    ROW("cpu", ALL,   10, 17,   ALL_REDUCE,     1 * K,   "oneshot", ANY,    0),
    ROW("cpu", ALL,   18, MOST, ALL_REDUCE,     256,     "oneshot", ANY,    0),
    ROW("cpu", ALL,   2,  MOST, ALL_REDUCE,     INF,     "twoshot", ANY,    0),
    ROW("cpu", ALL,   3,  3,    BROADCAST,      8 * K,   "oneshot", ANY,    0),
    ROW("cpu", ALL,   4,  5,    BROADCAST,      4 * K,   "oneshot", ANY,    0),
    ROW("cpu", ALL,   6,  9,    BROADCAST,      2 * K,   "oneshot", ANY,    0),
    ROW("cpu", ALL,   10, MOST, BROADCAST,      1 * K,   "oneshot", ANY,    0),
    ROW("cpu", ALL,   3,  MOST, BROADCAST,      INF,     "twoshot", ANY,    0),

    /* LL doubles the traffic, which real links feel. Two shots of it bridge the gap to Simple. */
    ROW("*",   FAST,  3,  4,    ALL_REDUCE,     128 * K, "oneshot", LL,     0),
    ROW("*",   FAST,  5,  8,    ALL_REDUCE,     64 * K,  "oneshot", LL,     0),
    ROW("*",   FAST,  9,  MOST, ALL_REDUCE,     32 * K,  "oneshot", LL,     0),
    ROW("*",   FAST,  3,  7,    ALL_REDUCE,     192 * K, "twoshot", LL,     0),
    ROW("*",   FAST,  8,  MOST, ALL_REDUCE,     512 * K, "twoshot", LL,     0),
    ROW("*",   FAST,  3,  MOST, ALL_REDUCE,     INF,     "twoshot", SIMPLE, 0),

    ROW("*",   SLOW,  2,  2,    ALL_REDUCE,     64 * K,  "oneshot", LL,     0),
    ROW("*",   SLOW,  3,  4,    ALL_REDUCE,     16 * K,  "oneshot", LL,     0),
    ROW("*",   SLOW,  5,  MOST, ALL_REDUCE,     8 * K,   "oneshot", LL,     0),
    ROW("*",   SLOW,  3,  MOST, ALL_REDUCE,     64 * K,  "twoshot", LL,     0),
    ROW("*",   SLOW,  2,  MOST, REDUCE_SCATTER, 64 * K,  "oneshot", LL,     0),
    ROW("*",   SLOW,  2,  MOST, ALL_GATHER,     64 * K,  "oneshot", LL,     0),
    ROW("*",   SLOW,  2,  MOST, ALL_TO_ALL,     64 * K,  "oneshot", LL,     0),
    ROW("*",   SLOW,  3,  MOST, BROADCAST,      32 * K,  "oneshot", LL,     0),

    /* A read over PCIe waits for a round trip, and a write does not. Half the blocks fill such a link. A ring
     * sends each block between two sockets once, and not once for each rank beyond. */
    ROW("*",   PCIE,  2,  MOST, ALL_REDUCE,     INF,     "push",    SIMPLE, 16),
    ROW("*",   PCIE,  2,  MOST, REDUCE_SCATTER, INF,     "push",    SIMPLE, 16),
    ROW("*",   PCIE,  2,  MOST, ALL_TO_ALL,     INF,     "push",    SIMPLE, 16),
    ROW("*",   PCIE,  2,  MOST, ALL_GATHER,     1 * M,   "push",    SIMPLE, 16),
    ROW("*",   PCIE,  2,  MOST, ALL_GATHER,     INF,     "ring",    SIMPLE, 16),

    /* Through host memory every byte is read over PCIe anyway, and what is pulled is written only once. */
    ROW("*",   SLOW,  2,  MOST, ALL_REDUCE,     INF,     "twoshot", SIMPLE, 0),
    ROW("*",   SLOW,  2,  MOST, REDUCE_SCATTER, INF,     "oneshot", SIMPLE, 0),
    ROW("*",   SLOW,  2,  MOST, ALL_GATHER,     INF,     "oneshot", SIMPLE, 0),
    ROW("*",   SLOW,  2,  MOST, ALL_TO_ALL,     INF,     "oneshot", SIMPLE, 0),
    ROW("*",   SLOW,  3,  MOST, BROADCAST,      INF,     "twoshot", SIMPLE, 0),

    ROW("*",   ALL,   2,  2,    ALL_REDUCE,     128 * K, "oneshot", ANY,    0),
    ROW("*",   ALL,   3,  5,    ALL_REDUCE,     32 * K,  "oneshot", ANY,    0),
    ROW("*",   ALL,   6,  9,    ALL_REDUCE,     16 * K,  "oneshot", ANY,    0),
    ROW("*",   ALL,   10, 16,   ALL_REDUCE,     8 * K,   "oneshot", ANY,    0),
    ROW("*",   ALL,   2,  2,    ALL_REDUCE,     256 * K, "twoshot", LL,     0),
    ROW("*",   ALL,   3,  3,    ALL_REDUCE,     192 * K, "twoshot", LL,     0),
    ROW("*",   ALL,   4,  16,   ALL_REDUCE,     256 * K, "twoshot", ANY,    0),

    /* A GPU reads at most 1 MiB from its peers to spare an exchange. */
    ROW("*",   ALL,   2,  2,    ALL_REDUCE,     1 * M,   "oneshot", ANY,    0),
    ROW("*",   ALL,   3,  3,    ALL_REDUCE,     512 * K, "oneshot", ANY,    0),
    ROW("*",   ALL,   17, MOST, ALL_REDUCE,     16 * K,  "oneshot", ANY,    0),
    ROW("*",   ALL,   2,  MOST, ALL_REDUCE,     INF,     "twoshot", SIMPLE, 0),
    ROW("*",   ALL,   3,  3,    BROADCAST,      512 * K, "oneshot", ANY,    0),
    ROW("*",   ALL,   4,  5,    BROADCAST,      256 * K, "oneshot", ANY,    0),
    ROW("*",   ALL,   6,  9,    BROADCAST,      128 * K, "oneshot", ANY,    0),
    ROW("*",   ALL,   10, MOST, BROADCAST,      64 * K,  "oneshot", ANY,    0),
    ROW("*",   ALL,   3,  MOST, BROADCAST,      INF,     "twoshot", ANY,    0),
    ROW("*",   ALL,   3,  MOST, REDUCE,         1 * M,   "oneshot", ANY,    0),
    ROW("*",   ALL,   3,  MOST, REDUCE,         INF,     "twoshot", ANY,    0),
    ROW("*",   ALL,   1,  MOST, NONE,           INF,     "oneshot", ANY,    0),
};
/* clang-format on */

const size_t default_row_count = sizeof default_rows / sizeof *default_rows;
