/* Reads and checks an ncclConfig_t or an ncclCollConfig_t. */
#include "libclient/comm/config.h"

#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

#include "ipc/log.h"
#include "ipc/settings.h"
#include "libclient/runtime/error.h"

/* clang-format off */
#define FIELD(member, low, high) {#member, offsetof(ncclConfig_t, member), (low), (high)}
/* clang-format on */

/* Most of these tune NCCL and mean nothing here, but a value that NCCL refuses is refused. */
static const struct field {
    const char *name;
    size_t offset;
    int least, most;
} fields[] = {
    FIELD(blocking, 0, 1),
    FIELD(cgaClusterSize, 0, INT_MAX),
    FIELD(minCTAs, 1, INT_MAX),
    FIELD(maxCTAs, 1, INT_MAX),
    FIELD(splitShare, 0, 1),
    FIELD(collnetEnable, 0, 1),
    FIELD(CTAPolicy, 0, 3),
    FIELD(shrinkShare, 0, 1),
    FIELD(nvlsCTAs, 1, INT_MAX),
    FIELD(nChannelsPerNetPeer, 1, INT_MAX),
    FIELD(nvlinkCentricSched, 0, 1),
    FIELD(launchOrderImplicit, 0, 1),
    FIELD(numRmaSig, 0, INT_MAX),
    FIELD(rmaEagerInit, 0, 1),
    FIELD(hostCftMode, ncclHostCftEnable, ncclHostCftFallback),
    FIELD(nvlsHostMode, 0, INT_MAX),
};

/* An older structure may have padding where a newer one has a field, so its size is not enough to go by. */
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
        {NCCL_VERSION(2, 31, 0), offsetof(ncclConfig_t, launchOrderImplicit)},
        {NCCL_VERSION(2, 32, 0), offsetof(ncclConfig_t, nvlsHostMode)},
        {UINT_MAX, sizeof(ncclConfig_t)},
    };
    size_t index = 0;
    while (index + 1 < sizeof releases / sizeof *releases && given->version >= releases[index].before)
        index++;
    return given->size < releases[index].bytes ? given->size : releases[index].bytes;
}

static ncclResult_t value_check(const char *call, const char *name, int value, int least, int most)
{
    if (value != NCCL_CONFIG_UNDEF_INT && (value < least || value > most))
        return error_set(ncclInvalidArgument, "%s: config.%s is %d, outside %d to %d", call, name, value,
                         least, most);
    return ncclSuccess;
}

static ncclResult_t config_check(const ncclConfig_t *full, const char *call)
{
    for (const struct field *field = fields; field < fields + sizeof fields / sizeof *fields; field++) {
        int value;
        memcpy(&value, (const char *)full + field->offset, sizeof value);
        TRY(value_check(call, field->name, value, field->least, field->most));
    }
    if (full->maxCTAs != NCCL_CONFIG_UNDEF_INT && full->minCTAs > full->maxCTAs)
        return error_set(ncclInvalidArgument, "%s: config.minCTAs is %d, above config.maxCTAs of %d", call,
                         full->minCTAs, full->maxCTAs);
    if (full->hostCftMode == ncclHostCftEnable)
        return error_set(ncclInvalidUsage,
                         "%s: config.hostCftMode is ncclHostCftEnable, and Ferry has no Compute Fabric "
                         "Transport; use ncclHostCftFallback",
                         call);
    return ncclSuccess;
}

static int setting_or(enum setting setting, int otherwise)
{
    return setting_is_set(setting) ? (int)setting_int(setting) : otherwise;
}

/* NCCL's order: maxCTAs bounds minCTAs; the two maxima bound the channels; then the two minima raise them. */
static void blocks_bound(const ncclConfig_t *full, struct comm_config *config)
{
    static atomic_bool warned;
    int min_ctas =
        setting_or(SETTING_NCCL_MIN_CTAS, full->minCTAs == NCCL_CONFIG_UNDEF_INT ? 1 : full->minCTAs);
    int max_ctas =
        setting_or(SETTING_NCCL_MAX_CTAS, full->maxCTAs == NCCL_CONFIG_UNDEF_INT ? INT_MAX : full->maxCTAs);
    int min_channels = setting_or(SETTING_NCCL_MIN_NCHANNELS, setting_or(SETTING_NCCL_MIN_NRINGS, 0));
    int max_channels = setting_or(SETTING_NCCL_MAX_NCHANNELS, setting_or(SETTING_NCCL_MAX_NRINGS, INT_MAX));
    int least = MAX(min_ctas, min_channels), most = MIN(max_ctas, max_channels);

    config->min_blocks = MAX(MIN(min_ctas, max_ctas), min_channels);
    config->max_blocks = MAX(most, config->min_blocks);
    if (least > most && !atomic_exchange(&warned, true))
        log_always("%s is %d, above %s of %d; %d counts for both",
                   least == min_channels ? "NCCL_MIN_NCHANNELS" : "minCTAs (NCCL_MIN_CTAS)", least,
                   most == max_channels ? "NCCL_MAX_NCHANNELS" : "maxCTAs (NCCL_MAX_CTAS)", most,
                   config->max_blocks);
}

static void network_override(struct comm_config *config)
{
    const char *name = setting_text(SETTING_NCCL_NET);

    if (!name)
        return;
    snprintf(config->network, sizeof config->network, "%s", name);
    config->network_source = "NCCL_NET";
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

    settings_note_init();
    config->blocking = setting_or(SETTING_NCCL_COMM_BLOCKING, full.blocking) != 0;
    config->zero_ctas = setting_or(SETTING_NCCL_CTA_POLICY, MAX(full.CTAPolicy, 0)) & NCCL_CTA_POLICY_ZERO;
    blocks_bound(&full, config);
    config->traffic_class = full.trafficClass;
    snprintf(config->name, sizeof config->name, "%s", full.commName ? full.commName : "");
    snprintf(config->network, sizeof config->network, "%s", full.netName ? full.netName : "");
    config->network_source = "config.netName";
    network_override(config);
    return ncclSuccess;
}

void config_inherit(const struct comm_config *parent, struct comm_config *config)
{
    settings_refresh();
    *config = *parent;
    network_override(config);
}

ncclResult_t call_config_read(const ncclCollConfig_t *given, const char *call, struct call_config *config)
{
    ncclCollConfig_t full = NCCL_COLLCONFIG_INITIALIZER;

    if (given->size < offsetof(ncclCollConfig_t, launchCompletionEvent) || given->magic != NCCL_API_MAGIC)
        return error_set(ncclInvalidArgument, "%s: config was not set up with NCCL_COLLCONFIG_INITIALIZER",
                         call);
    memcpy(&full, given, MIN(given->size, sizeof full));
    TRY(value_check(call, "forceAlgSelection", full.forceAlgSelection, 0, 1));
    TRY(value_check(call, "CTAPolicy", full.CTAPolicy, 0, 3));

    /* Like NCCL, this takes any number of blocks. */
    config->max_channels = full.maxCTAs > 0 && full.maxCTAs <= INT8_MAX ? (uint8_t)full.maxCTAs : 0;
    config->has_policy = full.CTAPolicy != NCCL_CONFIG_UNDEF_INT && !setting_is_set(SETTING_NCCL_CTA_POLICY);
    config->zero_ctas = config->has_policy && (full.CTAPolicy & NCCL_CTA_POLICY_ZERO);
    config->algorithms = full.algSelection;
    config->forces_algorithms = full.forceAlgSelection;
    config->launch_event = full.launchCompletionEvent;
    return ncclSuccess;
}
