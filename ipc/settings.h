/*
 * Settings, from the environment and from NCCL's and RCCL's conf files.
 *
 * As in NCCL, a setting is fixed by its first use, unless its row says otherwise. Until then it follows the
 * environment, which set-up calls read again on the application's thread. A use reads no variable and takes
 * no lock, so any thread may make one, also on the path of a collective.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* Each has one row, with its type, default and help, in settings_table.c or its transport's folder. */
enum setting {
    SETTING_FERRY_ALLOW_SIZE_MISMATCH,
    SETTING_FERRY_BACKEND,
    SETTING_FERRY_CMA,
    SETTING_FERRY_COMM_SECRET,
    SETTING_FERRY_CONNECT_TIMEOUT,
    SETTING_FERRY_DEADLOCK_TIMEOUT,
    SETTING_FERRY_EARLY_LAUNCH,
    SETTING_FERRY_ERROR_GRACE,
    SETTING_FERRY_HISTORY_BYTES,
    SETTING_FERRY_HISTORY_DAYS,
    SETTING_FERRY_KERNEL_NAMES,
    SETTING_FERRY_PACKET_BYTES,
    SETTING_FERRY_PARTIAL_SUMS,
    SETTING_FERRY_POLL_TIME,
    SETTING_FERRY_PROGRESS_THREADS,
    SETTING_FERRY_PEER_TIMEOUT,
    SETTING_FERRY_PORT_RANGE,
    SETTING_FERRY_REQUIRE,
    SETTING_FERRY_RESTART_TIMEOUT,
    SETTING_FERRY_RUNTIME_DIR,
    SETTING_FERRY_STREAM_WAITS,
    SETTING_FERRY_TUNING_FILE,
    SETTING_FERRY_USER_CONNECTIONS,
    SETTING_FERRY_USER_DESCRIPTORS,
    SETTING_FERRY_USER_MAPPINGS,
    SETTING_FERRY_USER_NIC_REGIONS,
    SETTING_FERRY_USER_PINNED_BYTES,
    SETTING_FERRY_USER_QUEUE_PAIRS,
    SETTING_FERRY_USER_QUEUES,
    SETTING_FERRY_USER_RANKS,
    SETTING_FERRY_USER_REGISTRATIONS,
    SETTING_FERRY_WAIT_WARNING,
    SETTING_FERRY_ZERO_COPY_WAIT,
    SETTING_NCCL_ALGO,
    SETTING_NCCL_COMM_BLOCKING,
    SETTING_NCCL_COMM_ID,
    SETTING_NCCL_CONF_FILE,
    SETTING_NCCL_CTA_POLICY,
    SETTING_NCCL_CUMEM_ENABLE,
    SETTING_NCCL_DEBUG,
    SETTING_NCCL_DEBUG_FILE,
    SETTING_NCCL_DEBUG_SUBSYS,
    SETTING_NCCL_DMABUF_ENABLE,
    SETTING_NCCL_ELASTIC_BUFFER_REGISTER,
    SETTING_NCCL_GIN_ENABLE,
    SETTING_NCCL_GIN_TYPE,
    SETTING_NCCL_GRAPH_REGISTER,
    SETTING_NCCL_HOSTID,
    SETTING_NCCL_L1_SHARED_MEMORY_CARVEOUT,
    SETTING_NCCL_LOCAL_REGISTER,
    SETTING_NCCL_MAX_CTAS,
    SETTING_NCCL_MAX_NCHANNELS,
    SETTING_NCCL_MAX_NRINGS,
    SETTING_NCCL_MEM_SYNC_DOMAIN,
    SETTING_NCCL_MIN_CTAS,
    SETTING_NCCL_MIN_NCHANNELS,
    SETTING_NCCL_MIN_NRINGS,
    SETTING_NCCL_MULTI_SEGMENT_REGISTER,
    SETTING_NCCL_NET,
    SETTING_NCCL_NET_FORCE_FLUSH,
    SETTING_NCCL_NET_GDR_LEVEL,
    SETTING_NCCL_NO_CACHE,
    SETTING_NCCL_P2P_DISABLE,
    SETTING_NCCL_P2P_LEVEL,
    SETTING_NCCL_PROTO,
    SETTING_NCCL_SOCKET_FAMILY,
    SETTING_NCCL_SOCKET_IFNAME,
    SETTING_NCCL_WIN_ENABLE,
#define SETTING(name, ...) SETTING_##name,
#include "daemon/net/transports.def"
    SETTING_COUNT,
};

/* Which narrow floats' partial sums travel between nodes as fp32: all, all but bf16, or none. */
enum partial_sums { PARTIAL_SUMS_FP32, PARTIAL_SUMS_AUTO, PARTIAL_SUMS_NATIVE };

/* Values of FERRY_STREAM_WAITS. */
enum stream_waits { STREAM_WAITS_AUTO, STREAM_WAITS_ALWAYS, STREAM_WAITS_NEVER };

/* Values of FERRY_BACKEND. */
enum backend_choice { BACKEND_AUTO, BACKEND_HIP, BACKEND_CUDA, BACKEND_HOST };

/* Bits of FERRY_REQUIRE. */
enum requirement { REQUIRE_RDMA = 1 << 0, REQUIRE_GDR = 1 << 1, REQUIRE_P2P = 1 << 2 };

/* Values of NCCL_P2P_LEVEL, nearest first. */
enum p2p_level { P2P_LEVEL_LOC, P2P_LEVEL_NVL, P2P_LEVEL_PIX, P2P_LEVEL_PXB, P2P_LEVEL_PHB, P2P_LEVEL_SYS };

/* Values of NCCL_NET_GDR_LEVEL, and paths between a GPU and a NIC. */
enum path_level {
    PATH_LEVEL_NONE,
    PATH_LEVEL_PIX, /* through one PCIe switch */
    PATH_LEVEL_PXB, /* through several */
    PATH_LEVEL_P2C, /* as a limit: PHB for a GPU with a C2C link, and else PXB */
    PATH_LEVEL_PHB, /* through a CPU */
    PATH_LEVEL_ANY,
};

/* Values of NCCL_DEBUG. */
enum debug_level { DEBUG_NONE, DEBUG_VERSION, DEBUG_WARN, DEBUG_INFO, DEBUG_ABORT, DEBUG_TRACE };

/* Returns a switch as 0 or 1, a number, a size in bytes, a time in milliseconds, a choice's enum, a set's
 * bits, or a port range as first << 16 | last. An unset or invalid setting gives its default, or else 0. */
long long setting_int(enum setting setting);

/* The value without surrounding blanks or quotes, or NULL if unset, empty or ignored. Never freed. */
const char *setting_text(enum setting setting);

bool setting_is_set(enum setting setting);

/* These four read the environment, so they are for the application's thread. */

/* Lets the settings that are not yet fixed follow the environment. */
void settings_refresh(void);

/* The same for one that is first needed after init. Once it is fixed, this costs one load. */
void setting_refresh(enum setting setting);

/* Refreshes, and fixes the settings that are read until the first init. */
void settings_note_init(void);

/* Refreshes, and logs once each setting that is in force, invalid, misspelt or ignored. Returns 0, or -EINVAL
 * with a message that names the first invalid FERRY_ setting. */
int settings_check(char *message, size_t size);

/* Reads every setting again. For tests: work under way may see old and new values mixed. */
void settings_reload(void);

/* Reads one setting again. */
void setting_reload(enum setting setting);
