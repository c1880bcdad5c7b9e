/* Reads and checks an ncclConfig_t. */
#include "libclient/comm/config.h"

#include <stdio.h>
#include <string.h>

#include "ipc/settings.h"
#include "libclient/error.h"

/* clang-format off */
#define FIELD(member, low, high) {#member, offsetof(ncclConfig_t, member), (low), (high)}
/* clang-format on */

/* Most of these tune NCCL and mean nothing here, but a value that NCCL refuses is refused. */
static const struct field {
    const char *name;
    size_t offset;
    int least, most;
} fields[] = {
    FIELD(blocking, 0, 1),           FIELD(cgaClusterSize, 0, INT_MAX),
    FIELD(minCTAs, 1, INT_MAX),      FIELD(maxCTAs, 1, INT_MAX),
    FIELD(splitShare, 0, 1),         FIELD(collnetEnable, 0, 1),
    FIELD(CTAPolicy, 0, 3),          FIELD(shrinkShare, 0, 1),
    FIELD(nvlsCTAs, 1, INT_MAX),     FIELD(nChannelsPerNetPeer, 1, INT_MAX),
    FIELD(nvlinkCentricSched, 0, 1),
};

/* An older structure can end in padding where a newer one has a field, so its version counts too. */
static size_t config_known_bytes(const ncclConfig_t *given)
{
    static const struct {
        unsigned before;
        size_t bytes;
    } releases[] = {
        {NCCL_VERSION(2, 17, 0), offsetof(ncclConfig_t, cgaClusterSize)},
        {NCCL_VERSION(2, 18, 0), offsetof(ncclConfig_t, splitShare)},
        {NCCL_VERSION(2, 25, 0), offsetof(ncclConfig_t, trafficClass)},
        {NCCL_VERSION(2, 27, 0), offsetof(ncclConfig_t, commName)},
        {NCCL_VERSION(2, 28, 0), offsetof(ncclConfig_t, nChannelsPerNetPeer)},
        {UINT_MAX, sizeof(ncclConfig_t)},
    };
    size_t index = 0;
    while (index + 1 < sizeof releases / sizeof *releases && given->version >= releases[index].before)
        index++;
    return given->size < releases[index].bytes ? given->size : releases[index].bytes;
}

static ncclResult_t config_check(const ncclConfig_t *full, const char *call)
{
    for (const struct field *field = fields; field < fields + sizeof fields / sizeof *fields; field++) {
        int value;
        memcpy(&value, (const char *)full + field->offset, sizeof value);
        if (value != NCCL_CONFIG_UNDEF_INT && (value < field->least || value > field->most))
            return error_set(ncclInvalidArgument, "%s: config.%s is %d, outside %d to %d", call, field->name,
                             value, field->least, field->most);
    }
    if (full->maxCTAs != NCCL_CONFIG_UNDEF_INT && full->minCTAs > full->maxCTAs)
        return error_set(ncclInvalidArgument, "%s: config.minCTAs is %d, above config.maxCTAs of %d", call,
                         full->minCTAs, full->maxCTAs);
    return ncclSuccess;
}

ncclResult_t config_read(const ncclConfig_t *given, const char *call, struct comm_config *config)
{
    ncclConfig_t full = NCCL_CONFIG_INITIALIZER;

    if (given) {
        if (given->size < offsetof(ncclConfig_t, blocking) || given->magic != NCCL_API_MAGIC)
            return error_set(ncclInvalidArgument, "%s: config was not set up with NCCL_CONFIG_INITIALIZER",
                             call);
        memcpy(&full, given, config_known_bytes(given));
    }
    TRY(config_check(&full, call));

    if (setting_is_set(SETTING_NCCL_COMM_BLOCKING))
        full.blocking = (int)setting_int(SETTING_NCCL_COMM_BLOCKING);
    if (setting_int(SETTING_NCCL_MAX_CTAS) > 0)
        full.maxCTAs = (int)setting_int(SETTING_NCCL_MAX_CTAS);
    if (setting_int(SETTING_NCCL_MIN_CTAS) > 0)
        full.minCTAs = (int)setting_int(SETTING_NCCL_MIN_CTAS);
    config->blocking = full.blocking != 0;
    config->min_blocks = full.minCTAs == NCCL_CONFIG_UNDEF_INT ? 1 : full.minCTAs;
    config->max_blocks = full.maxCTAs == NCCL_CONFIG_UNDEF_INT ? INT_MAX : full.maxCTAs;
    config->traffic_class = full.trafficClass;
    snprintf(config->name, sizeof config->name, "%s", full.commName ? full.commName : "");
    return ncclSuccess;
}
