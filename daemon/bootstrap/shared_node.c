/* Identifies the machine, keeps ranks' homes, and moves ranks to another job's daemon. */
#include "daemon/bootstrap/shared_node.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "daemon/bootstrap/join.h"
#include "daemon/bootstrap/membership.h"
#include "daemon/peer/listener.h"
#include "ipc/hash.h"

/* A rank that has moved to another daemon. */
struct guest {
    uint64_t alias; /* of its communicator */
    uint32_t rank;
    struct peer_listener *listener; /* at which ranks join a child that it leads; or NULL */
};

static struct location own;
static uint64_t machine_seed;

void shared_node_start(const struct location *location, uint64_t boot)
{
    own = *location;
    machine_seed = hash_word(hash_bytes(boot, own.name, location_machine_length(own.name)), geteuid());
}

/* Ranks can reach each other's daemons if those have one folder. It may have been recreated since the start.
 */
void shared_node_describe(Ferry__RankJoined *joined)
{
    struct stat folder;
    if (!*own.name || stat(own.folder, &folder) != 0)
        return;
    joined->has_machine = true;
    joined->machine = hash_word(hash_word(machine_seed, folder.st_dev), folder.st_ino);
    joined->daemon = own.name;
}

bool shared_node_knows(const char *daemon)
{
    return *own.name && location_is_sibling(own.name, daemon);
}

void homes_keep(struct comm *comm, Ferry__NodeInfo *const *nodes, size_t count)
{
    for (size_t index = 0; index < count; index++) {
        for (size_t at = 0; at < nodes[index]->n_ranks; at++) {
            const Ferry__RankInfo *rank_info = nodes[index]->ranks[at];
            if (rank_info->home.len != sizeof *comm->homes)
                continue;
            if (!comm->homes)
                comm->homes = must_alloc(comm->ranks * sizeof *comm->homes);
            memcpy(&comm->homes[rank_info->rank], rank_info->home.data, sizeof *comm->homes);
        }
    }
}

ProtobufCBinaryData home_of(const struct comm *comm, uint32_t rank)
{
    if (!comm->homes || !comm->homes[rank].identity)
        return (ProtobufCBinaryData){0};
    return (ProtobufCBinaryData){sizeof *comm->homes, (uint8_t *)&comm->homes[rank]};
}

static void guest_free(const struct client *client, struct guest *guest, const char *verb)
{
    struct comm *comm = comm_find(guest->alias);
    if (comm && !comm->formed && !comm->failure)
        bootstrap_fail(comm, FERRY__REFUSAL__KIND__REMOTE,
                       must_format("rank %u (host %s, pid %d) %s before all ranks had joined", guest->rank,
                                   node.host, client->pid, verb));
    peer_listener_release(guest->listener);
    free(guest);
}

void guests_move(struct comm *comm, const char *daemon)
{
    struct local_rank *local_rank;
    COMM_EACH_LOCAL_RANK (comm, local_rank) {
        Ferry__Moved moved = FERRY__MOVED__INIT;
        moved.member_id = local_rank->id;
        moved.daemon = (char *)daemon;
        client_reply(local_rank->client, NOTIFICATION(MOVED, moved, &moved));
        struct guest *guest = must_alloc(sizeof *guest);
        *guest =
            (struct guest){comm->alias, global_rank(local_rank), peer_listener_hold(comm->id_state.listener)};
        must(table_add(&local_rank->client->guests, local_rank->id, guest));
        local_rank_free(local_rank);
    }
    comm->local_size = 0;
}

void guest_note_left(struct client *client, uint64_t member_id)
{
    struct guest *guest = table_remove(&client->guests, member_id);
    if (guest)
        guest_free(client, guest, "aborted");
}

void guests_forget(struct client *client)
{
    struct guest *guest;
    TABLE_EACH (&client->guests, guest)
        guest_free(client, guest, "died");
    table_free(&client->guests);
}
