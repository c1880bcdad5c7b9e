/* Decides how a communicator uses stream operations and copy engines. Most uses need the flag page of one
 * node. */
#include "libclient/init/init.h"

#include "ipc/log.h"
#include "libclient/algo/layout.h"
#include "libclient/runtime/runtime.h"

/* selection_set_up() reports what is wrong with the file. */
static bool tuning_file_chooses_copies(void)
{
    const char *path = setting_text(SETTING_FERRY_TUNING_FILE);
    struct tuning_file file = {0};
    bool chooses = false;

    if (!path || tuning_file_read(path, &file) != ncclSuccess)
        return false;
    for (const struct tuning_row *row = file.rows; row < file.rows + file.count; row++)
        chooses |= row->protocol == TUNING_PROTOCOL_COPY;
    tuning_file_clear(&file);
    return chooses;
}

void stream_tuning_offer(const struct ncclComm *comm, struct tuning *tuning)
{
    static atomic_bool told;
    long long waits = setting_int(SETTING_FERRY_STREAM_WAITS);

    if (!comm->device->is_gpu)
        return;
    tuning->streams_may_wait = waits != STREAM_WAITS_NEVER && !comm->device->streams_share;
    if (member_nodes(comm->member) > 1) {
        if (comm->config.zero_ctas && comm->rank == 0 && !atomic_exchange(&told, true))
            log_always("NCCL_CTA_POLICY_ZERO has no effect on a communicator that spans nodes.");
        return;
    }
    tuning->run_at_once = waits != STREAM_WAITS_ALWAYS;
    tuning->zero_ctas = comm->config.zero_ctas;
    tuning->copy_staging_bytes =
        tuning->zero_ctas || tuning_file_chooses_copies() ? COPY_STAGING_BYTES : LEAST_COPY_STAGING_BYTES;
}

/* A wait for LL words cannot park, and each barrier costs more than the cache could save. */
void stream_tuning_take_turns(struct tuning *tuning)
{
    tuning->run_at_once = tuning->ll_bytes = tuning->group_ll_bytes = 0;
    tuning->staging_bytes = TURN_STAGING_BYTES / (2 * tuning->channels);
}
