/* Every setting's type, default and help. `make docs` writes the manual's table from here. */
#include "ipc/settings_table.h"

#include <limits.h>
#include <net/if.h>
#include <string.h>

#include "ipc/log.h"
#include "ipc/subnet.h"

/* NCCL ignores a filter of one character, and one that lists nothing. A letter that starts a name is kept. */
static bool interfaces_are_listed(const char *filter)
{
    if (!filter[strspn(filter, "^=,:")])
        return false;
    if (filter[1])
        return true;
    bool found = false;
    struct if_nameindex *all = if_nameindex();
    for (const struct if_nameindex *each = all; each && each->if_name; each++)
        found |= *each->if_name == *filter;
    if (all)
        if_freenameindex(all);
    return found;
}

static bool subnet_is_valid(const char *text)
{
    struct subnet subnet;
    return subnet_parse(text, &subnet);
}

/* clang-format off */
#define WORD(text, number) {.word = (text), .value = (number)}
#define ALIAS(text, number) {.word = (text), .value = (number), .unlisted = true}

static const struct setting_word partial_sums[] = {
    WORD("auto", PARTIAL_SUMS_AUTO), WORD("fp32", PARTIAL_SUMS_FP32), WORD("native", PARTIAL_SUMS_NATIVE), {0},
};
static const struct setting_word backends[] = {
    WORD("auto", BACKEND_AUTO), WORD("hip", BACKEND_HIP), WORD("cuda", BACKEND_CUDA), WORD("host", BACKEND_HOST),
    {0},
};

static const struct setting_word requirements[] = {
    WORD("rdma", REQUIRE_RDMA), WORD("gdr", REQUIRE_GDR), WORD("p2p", REQUIRE_P2P), ALIAS("none", 0),
    {0},
};

static const struct setting_word stream_waits[] = {
    WORD("auto", STREAM_WAITS_AUTO), WORD("always", STREAM_WAITS_ALWAYS), WORD("never", STREAM_WAITS_NEVER), {0},
};

/* The bits of ncclConfig_t's CTAPolicy. */
static const struct setting_word cta_policies[] = {
    WORD("DEFAULT", 0), WORD("EFFICIENCY", 1), WORD("ZERO", 2), ALIAS("0", 0), ALIAS("1", 1), ALIAS("2", 2),
    {0},
};

static const struct setting_word families[] = {
    WORD("AF_INET", 4), WORD("AF_INET6", 6),
    {0},
};

/* The numbers are NCCL's older spellings. */
static const struct setting_word gdr_levels[] = {
    WORD("LOC", PATH_LEVEL_NONE), WORD("PIX", PATH_LEVEL_PIX), WORD("PXB", PATH_LEVEL_PXB),
    WORD("P2C", PATH_LEVEL_P2C), WORD("PHB", PATH_LEVEL_PHB), WORD("SYS", PATH_LEVEL_ANY),
    ALIAS("NVL", PATH_LEVEL_NONE), ALIAS("NVB", PATH_LEVEL_NONE), ALIAS("C2C", PATH_LEVEL_NONE),
    ALIAS("XGMI", PATH_LEVEL_NONE), ALIAS("PXN", PATH_LEVEL_P2C),
    ALIAS("0", PATH_LEVEL_NONE), ALIAS("1", PATH_LEVEL_PIX), ALIAS("2", PATH_LEVEL_PXB), ALIAS("3", PATH_LEVEL_PHB),
    ALIAS("4", PATH_LEVEL_ANY), ALIAS("5", PATH_LEVEL_ANY), ALIAS("6", PATH_LEVEL_ANY), ALIAS("7", PATH_LEVEL_ANY),
    ALIAS("8", PATH_LEVEL_ANY), ALIAS("9", PATH_LEVEL_ANY), ALIAS("10", PATH_LEVEL_ANY),
    {0},
};

static const struct setting_word p2p_levels[] = {
    WORD("LOC", P2P_LEVEL_LOC), WORD("NVL", P2P_LEVEL_NVL), WORD("PIX", P2P_LEVEL_PIX), WORD("PXB", P2P_LEVEL_PXB),
    WORD("PHB", P2P_LEVEL_PHB), WORD("SYS", P2P_LEVEL_SYS),
    ALIAS("XGMI", P2P_LEVEL_NVL), ALIAS("NVB", P2P_LEVEL_NVL), ALIAS("C2C", P2P_LEVEL_NVL),
    ALIAS("P2C", P2P_LEVEL_PXB), ALIAS("PXN", P2P_LEVEL_PXB),
    ALIAS("0", P2P_LEVEL_LOC), ALIAS("1", P2P_LEVEL_PIX), ALIAS("2", P2P_LEVEL_PXB), ALIAS("3", P2P_LEVEL_PHB),
    ALIAS("4", P2P_LEVEL_SYS), ALIAS("5", P2P_LEVEL_SYS),
    {0},
};

static const struct setting_word levels[] = {
    WORD("NONE", DEBUG_NONE), WORD("VERSION", DEBUG_VERSION), WORD("WARN", DEBUG_WARN), WORD("INFO", DEBUG_INFO),
    WORD("TRACE", DEBUG_TRACE), ALIAS("ABORT", DEBUG_ABORT), ALIAS("OFF", DEBUG_NONE), ALIAS("0", DEBUG_NONE),
    ALIAS("ERROR", DEBUG_WARN), ALIAS("WARNING", DEBUG_WARN),
    {0},
};

/* The aliases are NCCL's subsystems under which Ferry logs nothing. */
static const struct setting_word subsystems[] = {
    WORD("INIT", LOG_INIT), WORD("COLL", LOG_COLL), WORD("P2P", LOG_P2P), WORD("NET", LOG_NET),
    WORD("TUNING", LOG_TUNING), WORD("ENV", LOG_ENV), WORD("ALLOC", LOG_ALLOC), WORD("REG", LOG_REG), WORD("ALL", -1),
    ALIAS("ALLOC_HOST", 0), ALIAS("BOOTSTRAP", 0), ALIAS("CALL", 0), ALIAS("DESTROY", 0), ALIAS("GRAPH", 0),
    ALIAS("NVLS", 0), ALIAS("PROFILE", 0), ALIAS("PROXY", 0), ALIAS("RAS", 0), ALIAS("SHM", 0),
    ALIAS("VERBS", 0),
    {0},
};

#define ROW(setting, kind, ...) [SETTING_##setting] = {.name = #setting, .type = SETTING_TYPE_##kind, __VA_ARGS__}

const struct setting_row setting_rows[SETTING_COUNT] = {
    ROW(FERRY_ALLOW_SIZE_MISMATCH, SWITCH, .fallback = "0",
        .help = "Lets a send and its receive differ in size. The shorter of the two is moved, and the rest is lost."),
    ROW(FERRY_BACKEND, CHOICE, .words = backends, .fallback = "auto",
        .help = "Where buffers live and collectives run. `auto` takes a GPU runtime that has a device, and `host` "
                "only where there is no GPU."),
    ROW(FERRY_CMA, SWITCH, .fallback = "1",
        .help = "On `host`, whether ranks may read each other's unregistered inputs with `process_vm_readv`."),
    ROW(FERRY_COMM_SECRET, TEXT, .reading = SETTING_READ_ALWAYS, .secret = true,
        .help = "With `NCCL_COMM_ID`, a text that all ranks share and that a rank must know to join."),
    ROW(FERRY_CONNECT_TIMEOUT, SECONDS, .reading = SETTING_READ_UNTIL_INIT, .max = 1000000, .fallback = "30",
        .help = "How long init tries to reach the daemon that made the unique id."),
    ROW(FERRY_DEADLOCK_TIMEOUT, SECONDS, .max = 1000000, .fallback = "6",
        .help = "How long ranks wait in a cycle that can never end, before their communicator fails. With 0 they "
                "stay, for a debugger."),
    ROW(FERRY_EARLY_LAUNCH, SWITCH, .fallback = "1",
        .help = "On NVIDIA GPUs from Hopper on, whether the kernels of collectives and transfers are programmatic "
                "dependent launches. In a captured graph those have edges that carry data."),
    ROW(FERRY_ERROR_GRACE, SECONDS, .max = 1000000, .fallback = "10",
        .help = "How long a failed GPU operation waits for the application to read the error or abort, before "
                "Ferry prints the cause and faults the stream."),
    ROW(FERRY_HISTORY_BYTES, SIZE, .max = 1LL << 40, .fallback = "128M",
        .help = "The daemon removes a user's oldest jobs from `ferryctl history` beyond this size. 0 records none."),
    ROW(FERRY_HISTORY_DAYS, NUMBER, .min = 1, .max = 36500, .fallback = "30",
        .help = "The daemon removes older jobs from `ferryctl history`."),
    ROW(FERRY_KERNEL_NAMES, SWITCH, .fallback = "1",
        .help = "Whether kernels are named after their collective, for profilers. That loads each seven times."),
    ROW(FERRY_PACKET_BYTES, SIZE, .max = 1 << 30,
        .help = "The largest message to one peer that uses the LL protocol. Unset, the selection table decides."),
    ROW(FERRY_PARTIAL_SUMS, CHOICE, .words = partial_sums, .fallback = "auto",
        .help = "How partial sums travel between nodes. `auto` sends those of fp16 and fp8 as fp32, and `fp32` those "
                "of bf16 too. `native` sends less, but they can overflow. The widest of any rank applies."),
    ROW(FERRY_POLL_TIME, SECONDS, .max = 1000, .fallback = "1",
        .help = "How long the daemon's progress threads poll after their last work, if no other thread wants the CPU. "
                "The threads of TCP's stripes poll for 2 ms at most."),
    ROW(FERRY_PROGRESS_THREADS, NUMBER, .min = 1, .max = 64,
        .help = "The most progress threads in the daemon. Unset, each RDMA NIC has one, and each interface for TCP one "
                "for 8 CPUs, from 1 to 4; in all, at most one for each CPU."),
    ROW(FERRY_PEER_TIMEOUT, SECONDS, .reading = SETTING_READ_UNTIL_INIT, .max = 1000000, .fallback = "120",
        .help = "How long another node may be silent before the communicator fails. The job is warned after 10 s, or "
                "half of this if that is less."),
    ROW(FERRY_PORT_RANGE, PORTS, .reading = SETTING_READ_UNTIL_INIT,
        .help = "The TCP ports at which a private daemon may listen for other nodes. Unset, the kernel chooses one."),
    ROW(FERRY_REQUIRE, SET, .words = requirements,
        .help = "Fast paths whose absence fails init instead of slowing the job: an RDMA NIC, GPUDirect, peer "
                "access between GPUs. The first also forbids failover to TCP."),
    ROW(FERRY_RESTART_TIMEOUT, SECONDS, .reading = SETTING_READ_UNTIL_INIT, .max = 1000000, .fallback = "4",
        .help = "How long a job that spans nodes waits for a daemon that has ended to be back, up to "
                "`FERRY_PEER_TIMEOUT`. A node that is evicted is named only after this."),
    ROW(FERRY_RUNTIME_DIR, TEXT,
        .help = "The folder of a private daemon. Unset, Ferry uses the system daemon if there is one, else a "
                "private one in a folder of this user's."),
    ROW(FERRY_STREAM_WAITS, CHOICE, .words = stream_waits, .fallback = "auto",
        .help = "Whether a kernel that waits for a peer gives up its multiprocessors. With `auto` it does in "
                "a large operation whose peers have been late, and always among processes that take turns on one GPU."),
    ROW(FERRY_TUNING_FILE, TEXT, .reading = SETTING_READ_ALWAYS,
        .help = "A file whose rows override the choice of algorithms within a node, as `ferry-bench tune` writes it."),
    ROW(FERRY_USER_CONNECTIONS, NUMBER, .max = INT_MAX, .fallback = "1024",
        .help = "For the system daemon: the most processes of one user that may be connected."),
    ROW(FERRY_USER_DESCRIPTORS, NUMBER, .max = INT_MAX,
        .help = "For the system daemon: the most descriptors that it holds for one user. Unset, half of its limit."),
    ROW(FERRY_USER_MAPPINGS, NUMBER, .max = INT_MAX, .fallback = "16384",
        .help = "For the system daemon: the most segments of one user's host memory that it maps for the network."),
    ROW(FERRY_USER_NIC_REGIONS, NUMBER, .max = INT_MAX, .fallback = "262144",
        .help = "For the system daemon: the most memory regions that one user may have on RDMA NICs."),
    ROW(FERRY_USER_PINNED_BYTES, SIZE, .max = 1LL << 50,
        .help = "For the system daemon: the most bytes of one user's host memory that it maps for the network. Unset, half of the node's memory."),
    ROW(FERRY_USER_QUEUE_PAIRS, NUMBER, .max = INT_MAX, .fallback = "65536",
        .help = "For the system daemon: the most RDMA queue pairs of one user."),
    ROW(FERRY_USER_QUEUES, NUMBER, .max = INT_MAX, .fallback = "8192",
        .help = "For the system daemon: the most network queues of one user."),
    ROW(FERRY_USER_RANKS, NUMBER, .max = INT_MAX, .fallback = "4096",
        .help = "For the system daemon: the most ranks of one user, added up over all communicators."),
    ROW(FERRY_USER_REGISTRATIONS, NUMBER, .max = INT_MAX, .fallback = "1048576",
        .help = "For the system daemon: the most registered buffers, windows and network keys of one user."),
    ROW(FERRY_WAIT_WARNING, SECONDS, .max = 1000000, .fallback = "30",
        .help = "How long an operation waits without progress before Ferry prints the diagnosis. 0 is never."),
    ROW(FERRY_ZERO_COPY_WAIT, SECONDS, .max = 60,
        .help = "How much longer a sender waits for a late receiver on its node if its buffer is registered, before "
                "it copies the data and runs ahead. Unset, 0.2 ms on a GPU and 2 ms on `host`."),
    ROW(NCCL_ALGO, TEXT, .reading = SETTING_READ_ALWAYS,
        .help = "The algorithms that collectives may use within a node, such as `^push` or `allreduce:ring`."),
    ROW(NCCL_COMM_BLOCKING, SWITCH, .excess = SETTING_EXCESS_IGNORED,
        .help = "Overrides `blocking` in every communicator's `ncclConfig_t`."),
    ROW(NCCL_COMM_ID, TEXT, .reading = SETTING_READ_ALWAYS,
        .help = "The `HOST:PORT` of rank 0's node. Every rank can then call `ncclGetUniqueId` itself."),
    ROW(NCCL_CONF_FILE, TEXT,
        .help = "A conf file to read in place of `~/.nccl.conf` and `~/.rccl.conf`. Only the environment sets it."),
    ROW(NCCL_CTA_POLICY, SET, .words = cta_policies,
        .help = "With `ZERO`, operations that reduce nothing run on the copy engines. Overrides `CTAPolicy` in the "
                "configurations of communicators and calls."),
    ROW(NCCL_CUMEM_ENABLE, SWITCH, .fallback = "1",
        .help = "Whether Ferry uses the GPU runtime's virtual memory API. With HIP it does so only if this is "
                "set, and from HIP 7.14."),
    ROW(NCCL_DEBUG, CHOICE, .words = levels, .fallback = "NONE",
        .help = "How much to log: the version, also the cause of each error, or also what NCCL_DEBUG_SUBSYS "
                "selects. `TRACE` logs the same as `INFO`."),
    ROW(NCCL_DEBUG_FILE, TEXT,
        .help = "Where to log in place of stdout. `%h` stands for the host's name, `%p` for the process id and "
                "`%%` for `%`."),
    ROW(NCCL_DEBUG_SUBSYS, FILTER, .words = subsystems, .fallback = "INIT,ENV",
        .help = "What `NCCL_DEBUG=INFO` logs. NCCL's other subsystems are accepted and select nothing."),
    ROW(NCCL_DMABUF_ENABLE, SWITCH, .fallback = "1",
        .help = "Whether NICs get GPU memory as dma-bufs. Off, data between nodes passes through host memory."),
    ROW(NCCL_ELASTIC_BUFFER_REGISTER, SWITCH, .fallback = "1",
        .help = "Whether a window may mix device and host-located segments."),
    ROW(NCCL_GIN_ENABLE, SWITCH, .fallback = "1",
        .help = "Whether applications may use the network for one-sided operations. Collectives use it regardless."),
    ROW(NCCL_GIN_TYPE, NUMBER, .fallback = "-1", .min = -1, .max = INT_MAX, .excess = SETTING_EXCESS_MASKED,
        .help = "The kind of GIN: -1 for any, or 2 for proxy, which is Ferry's. Other values turn GIN off."),
    ROW(NCCL_GRAPH_REGISTER, SWITCH, .fallback = "1",
        .help = "Whether ncclMemAlloc buffers that a capture uses are registered for the graph."),
    ROW(NCCL_HOSTID, TEXT,
        .help = "The node's identity. Processes with different values use different private daemons, as if on "
                "different nodes."),
    ROW(NCCL_L1_SHARED_MEMORY_CARVEOUT, NUMBER, .fallback = "0", .min = -1, .max = 100,
        .excess = SETTING_EXCESS_IGNORED,
        .help = "On NVIDIA GPUs, the percentage of L1 that Ferry's kernels prefer as shared memory. 0 and -1 leave it "
                "to the driver."),
    ROW(NCCL_LOCAL_REGISTER, SWITCH, .fallback = "1",
        .help = "Whether buffers given to `ncclCommRegister` are shared with peers. Off, they are staged."),
    ROW(NCCL_MAX_CTAS, NUMBER, .min = 1, .max = INT_MAX, .excess = SETTING_EXCESS_IGNORED,
        .help = "The most thread blocks in one rank's kernel. Overrides `maxCTAs` in `ncclConfig_t`."),
    ROW(NCCL_MAX_NCHANNELS, NUMBER, .min = 1, .max = INT_MAX, .excess = SETTING_EXCESS_CHANNELS,
        .help = "Another bound on a kernel's thread blocks. The lower of this and `maxCTAs` holds."),
    ROW(NCCL_MAX_NRINGS, NUMBER, .min = 1, .max = INT_MAX, .excess = SETTING_EXCESS_CHANNELS,
        .help = "The older name of `NCCL_MAX_NCHANNELS`, which overrides it."),
    ROW(NCCL_MEM_SYNC_DOMAIN, SWITCH, .fallback = "1",
        .help = "On NVIDIA GPUs from Hopper on, whether kernels run in the remote memory sync domain, where their "
                "fences do not wait for other kernels' writes."),
    ROW(NCCL_MIN_CTAS, NUMBER, .min = 1, .max = INT_MAX, .excess = SETTING_EXCESS_IGNORED,
        .help = "The thread blocks that a large operation gets even if they are more than half of those vacant. "
                "Overrides `minCTAs` in `ncclConfig_t`."),
    ROW(NCCL_MIN_NCHANNELS, NUMBER, .max = INT_MAX, .excess = SETTING_EXCESS_CHANNELS,
        .help = "Acts as `minCTAs` does, and the higher of the two holds. It outranks every maximum."),
    ROW(NCCL_MIN_NRINGS, NUMBER, .max = INT_MAX, .excess = SETTING_EXCESS_CHANNELS,
        .help = "The older name of `NCCL_MIN_NCHANNELS`, which overrides it."),
    ROW(NCCL_MULTI_SEGMENT_REGISTER, SWITCH, .fallback = "1",
        .help = "Whether a registered range may span several physical allocations. Off, such ranges are staged."),
    ROW(NCCL_NET, TEXT, .reading = SETTING_READ_ALWAYS,
        .help = "The network that a communicator must use, or fail: `Socket` for TCP, `IB` for verbs, or "
                "`Libfabric`. Overrides `netName` in `ncclConfig_t`."),
    ROW(NCCL_NET_FORCE_FLUSH, SWITCH, .fallback = "0",
        .help = "Flushes RDMA writes also to NVIDIA GPUs from Hopper on."),
    ROW(NCCL_NET_GDR_LEVEL, CHOICE, .words = gdr_levels, .fallback = "P2C",
        .help = "How far a NIC may be from a GPU and still access its memory: never, across one PCIe switch, across "
                "several, also across the CPU if the GPU has a C2C link, across any one CPU, or at any distance."),
    ROW(NCCL_NO_CACHE, TEXT,
        .help = "`NCCL_*` settings to read again for each communicator or registration, between commas, or `ALL`. "
                "It is read at the first call, and cannot name `NCCL_HOSTID` or `NCCL_SOCKET_*`."),
    ROW(NCCL_P2P_DISABLE, SWITCH, .fallback = "0", .excess = SETTING_EXCESS_IGNORED,
        .help = "Keeps GPUs from mapping each other's memory, so that data passes through pinned host memory."),
    ROW(NCCL_P2P_LEVEL, CHOICE, .words = p2p_levels, .fallback = "SYS",
        .help = "How far apart two GPUs may be and still use peer access: joined by NVLink or xGMI, by one PCIe switch, "
                "by several, on one socket, or anywhere. `LOC` acts as `NCCL_P2P_DISABLE=1`."),
    ROW(NCCL_PROTO, TEXT, .reading = SETTING_READ_ALWAYS,
        .help = "The protocols that they may use, `LL` and `Simple`, in the syntax of `NCCL_ALGO`."),
    ROW(NCCL_SOCKET_FAMILY, CHOICE, .reading = SETTING_READ_UNTIL_INIT, .words = families,
        .help = "Whether daemons talk over IPv4 or IPv6. Unset, IPv4 is preferred."),
    ROW(NCCL_SOCKET_IFNAME, TEXT, .reading = SETTING_READ_UNTIL_INIT, .accepts = interfaces_are_listed,
        .takes = "names of interfaces, such as eth0,ib",
        .help = "The network interfaces that daemons may use: a list of prefixes, or after `=` of whole names. A "
                "leading `^` lists those not to use."),
    ROW(NCCL_WIN_ENABLE, SWITCH, .fallback = "1",
        .help = "Whether windows are made. Off, `ncclCommWindowRegister` succeeds with a NULL window."),
#define SETTING(...) ROW(__VA_ARGS__, .of_transport = true),
#include "daemon/net/transports.def"
};
/* clang-format on */
