/* Communicators, and the ranks of this node that sit in them. */
#pragma once

#include "daemon/client.h"
#include "daemon/horizon.h"
#include "daemon/ids.h"
#include "daemon/peers/door.h"
#include "ipc/monotonic.h"
#include "ipc/status_page.h"

/* A rank that is connected now. */
struct member {
    TAILQ_ENTRY(member) link;
    uint64_t serial; /* ascending along `members` */
    struct client *client;
    uint64_t number; /* the client's */
    struct comm *comm;
    uint32_t rank;              /* within this node: the index of its seat */
    struct status_page *status; /* which the client may change at any time */
    char *backend, *bus_id;
    int device;

    struct share *share; /* while it is in an exchange */
    int64_t since;       /* when it joined, or entered its latest exchange */
    bool asks_missing;   /* it wants to know which ranks it is waiting for */

    struct table regions; /* by row */
    uint32_t row_end;     /* no region has had a row from here on */
    bool open;            /* it takes imports */
    const uint64_t *region_table;
};

struct seat {
    uint32_t rank; /* in the communicator */
    Ferry__RankReport__State state;
    struct member *member; /* if present */
    enum failure_cause departure;
    uint64_t process, started;
    int pid;
};

struct comm {
    TAILQ_ENTRY(comm) link;
    uint64_t serial; /* ascending along `comms` */
    uint64_t id, alias;
    uint64_t job;
    uint8_t secret[PROTOCOL_SECRET_BYTES], key[PROTOCOL_SECRET_BYTES];
    char *name;
    struct retired *retired; /* of the user who first named it */

    bool formed;
    char *failure; /* why it will never form */
    Ferry__Refusal__Kind failure_kind;
    bool resumed;             /* it formed under another daemon */
    struct stopwatch absence; /* of its ranks that have not come back since */

    bool is_root;
    struct id_state id_state;
    struct reach reach;
    struct meeting *meeting;   /* at the root, while it forms */
    struct petition *petition; /* elsewhere, while it forms */
    struct cluster *cluster;   /* once it has formed over several nodes, and while this one has a part */
    LIST_HEAD(, dial) dials;
    LIST_HEAD(, spare_id) spare_ids;
    struct missing_poll *missing_poll;

    struct horizon horizon;

    uint64_t round; /* finished exchanges */
    uint32_t ranks; /* on all nodes; 0 until the first has joined */

    /* This node's: in the order of joining until it forms, and then of rank. */
    uint32_t size, present;
    struct seat seats[LIMIT_LOCAL_RANKS];
};

/* Those that have a rank present, and their ranks. */
extern TAILQ_HEAD(comm_list, comm) comms;
extern TAILQ_HEAD(member_list, member) members;

#define COMM_EACH_MEMBER(comm, each)                                                                         \
    for (uint32_t each##_rank = 0; each##_rank < (comm)->size; each##_rank++)                                \
        if (((each) = (comm)->seats[each##_rank].member))

/* Also finds the most recent of those whose ranks have all left, so that their ids admit nobody. */
struct comm *comm_find(uint64_t alias);
struct comm *comm_new(uint64_t id, const uint8_t *secret, uid_t uid);

/* Finds or makes it. NULL if another communicator has the alias, which takes a damaged id and much luck. */
struct comm *comm_get(uint64_t id, const uint8_t *secret, uid_t uid);

/* Takes one that has no rank present. */
void comm_free(struct comm *comm);

/* Puts a new rank, which has been charged for, in an empty seat or the next. */
struct member *member_new(struct client *client, struct comm *comm, uint32_t seat, const Ferry__Join *join,
                          struct status_page *status);

/* Empties the seat, and tells nobody. */
void member_free(struct member *member);

/* Marks a seat as gone, freeing its member if any, and tells the others. */
void seat_vacate(struct comm *comm, uint32_t rank, enum failure_cause cause);

/* Such as "rank 2 (host a, pid 4711) died". The caller frees it. */
char *seat_describe_departure(const struct comm *comm, uint32_t rank);
