/* Resolves a communicator's selection table from the settings, and checks that its ranks got the same. */
#include "libclient/init/init.h"

#include <stdio.h>

#include "ipc/log.h"
#include "libclient/comm/failure.h"
#include "libclient/runtime/error.h"

static void note_once(atomic_bool *told, const char *note)
{
    if (*note && !atomic_exchange(told, true))
        log_always("%s.", note);
}

static void notes_tell(const struct ncclComm *comm, const struct selection_notes *notes)
{
    static atomic_bool algorithms_told, protocols_told, order_told, nodes_told;

    if (comm->network) {
        if (notes->demands_choice)
            note_once(&nodes_told,
                      "NCCL_ALGO and NCCL_PROTO have no effect on a communicator that spans nodes");
    } else if (comm->ranks > 1) {
        note_once(&algorithms_told, notes->algorithms);
        note_once(&protocols_told, notes->protocols);
        note_once(&order_told, notes->order);
    }
}

ncclResult_t selection_set_up(struct ncclComm *comm, const char *arch)
{
    struct planner *planner = &comm->resources->planner;
    struct selection_key key = {.links = comm->resources->links.kind, .ranks = comm->local_ranks};
    const char *path = setting_text(SETTING_FERRY_TUNING_FILE);
    struct tuning_file file = {0};
    struct selection selection;
    struct selection_notes notes;
    struct selection_overrides overrides = {
        .file = path ? &file : NULL,
        .algorithms = setting_text(SETTING_NCCL_ALGO),
        .protocols = setting_text(SETTING_NCCL_PROTO),
        .has_ll_limit = !planner->tuning.rows_choose_protocol,
    };

    snprintf(key.arch, sizeof key.arch, "%s", arch);
    if (path)
        TRY(tuning_file_read(path, &file));
    ncclResult_t result = selection_resolve(&key, &overrides, &selection, &notes);
    tuning_file_clear(&file);
    TRY(result);
    if (comm->rank == 0)
        notes_tell(comm, &notes);
    if (comm->network)
        return ncclSuccess;

    planner->selection = selection;
    if (comm->rank == 0 && comm->ranks > 1)
        selection_log(&selection);
    return ncclSuccess;
}

/* Those that differ from the most common table are named, since they are likely the ones to fix. */
ncclResult_t selections_compare(const struct ncclComm *comm, const uint64_t hashes[LIMIT_LOCAL_RANKS])
{
    char differing[LIMIT_LOCAL_RANKS * sizeof ", 63"] = "";
    int usual = 0, most = 0;
    size_t used = 0;

    for (int rank = 0; rank < comm->ranks; rank++) {
        int alike = 0;
        for (int other = 0; other < comm->ranks; other++)
            alike += hashes[other] == hashes[rank];
        if (alike > most) {
            most = alike;
            usual = rank;
        }
    }
    if (most == comm->ranks)
        return ncclSuccess;
    for (int rank = 0; rank < comm->ranks; rank++)
        if (hashes[rank] != hashes[usual])
            used +=
                (size_t)snprintf(differing + used, sizeof differing - used, "%s%d", used ? ", " : "", rank);
    return error_set(
        ncclInvalidUsage,
        "rank%s %s would choose other algorithms than %s; give all ranks the same FERRY_TUNING_FILE, "
        "NCCL_ALGO and NCCL_PROTO",
        comm->ranks - most > 1 ? "s" : "", differing, rank_label(comm, usual).text);
}
