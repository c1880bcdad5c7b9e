/* The rest of NCCL's symbols, each refusing with a message. Were one missing, a program that maps NCCL beside
 * Ferry, as PyTorch does, would call NCCL's with Ferry's handles. */
#include "ipc/version.h"
#include "libclient/runtime/error.h"

static ncclResult_t refuse(const char *name)
{
    return error_set(ncclInvalidUsage, "%s: Ferry " FERRY_VERSION " does not offer this function", name);
}

/* Defines the symbol `name`. It reads no argument, so one parameter list serves every signature. */
#define EXPORT(type, name)                                                                                   \
    __attribute__((visibility("default"))) type unsupported_##name(void) __asm__(#name);                     \
    type unsupported_##name(void)

#define REFUSE_WITH(type, name, ...)                                                                         \
    EXPORT(type, name)                                                                                       \
    {                                                                                                        \
        refuse(#name);                                                                                       \
        return (type){__VA_ARGS__};                                                                          \
    }

#define REFUSE(name) REFUSE_WITH(ncclResult_t, name, ncclInvalidUsage)

/* The layout of ncclTeam_t. A team of no ranks stands for failure. */
struct cft_team {
    int ranks, rank, stride;
};

/* The device API's all-to-all helpers. */
REFUSE(ncclGinInboxA2ACreateRequirement)
REFUSE(ncclGinOutboxCreateRequirement)
REFUSE(ncclLLA2ACreateRequirement)
REFUSE_WITH(int, ncclLLA2ACalcSlots, 0)

/* The Compute Fabric Transport. */
REFUSE(ncclGetCftDeviceLeInfo)
REFUSE(ncclGetMultimemDeviceLeInfo)
REFUSE(ncclGetPeerDeviceLeInfo)
REFUSE_WITH(struct cft_team, ncclTeamCft, 0)
REFUSE_WITH(struct cft_team, ncclTeamCftMultimem, 0)

ncclResult_t ncclSetEncryption(const ncclEncryptionConfig_t *config)
{
    if (!config || config->size < sizeof *config || config->magic != NCCL_API_MAGIC)
        return error_set(ncclInvalidArgument,
                         "%s: config was not set up with NCCL_ENCRYPTION_CONFIG_INITIALIZER", __func__);
    if (config->mode == NCCL_ENCRYPTION_MODE_NONE)
        return ncclSuccess;
    return error_set(ncclInvalidUsage,
                     "%s: Ferry does not encrypt its traffic; run it on a trusted or encrypted network",
                     __func__);
}
