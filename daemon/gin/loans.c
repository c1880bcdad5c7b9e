/*
 * Lends memory to other nodes and borrows theirs. A node asks for a key when a descriptor first names it, and
 * so can check later descriptors by itself. A key that is removed stays mapped until each borrower has
 * finished with it.
 */
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "daemon/gin/mesh.h"

enum {
    RETRY_NS = 500000,   /* after which a key that is not there yet is asked for again */
    STALE_NS = 50000000, /* of a refusal that a queue did not stay to hear */
};

static uint64_t name_key(uint32_t rank, uint32_t key)
{
    return (uint64_t)rank << 32 | key;
}

static Ferry__KeyName name_make(uint32_t rank, uint32_t key)
{
    Ferry__KeyName name = FERRY__KEY_NAME__INIT;
    name.rank = rank;
    name.key = key;
    return name;
}

/* Past the limit the link fails, and so soon gives all back. */
static void loans_charge(struct link *link, size_t segments)
{
    const char *refusal = account_charge(&link->mesh->net.account, RESOURCE_LOANS, segments);
    if (!refusal)
        return;
    link_refuse(&link->net, refusal);
    account_impose(&link->mesh->net.account, RESOURCE_LOANS, segments);
}

/* The borrower. A key counts as one segment until it is known to have more. */

static void remote_ask(struct remote *remote)
{
    Ferry__KeyName name = name_make(remote->rank, remote->key);
    remote->state = REMOTE_ASKED;
    link_send(remote->link, LINK_MESSAGE(ASK, ask, &name));
}

struct remote *remote_find(struct link *link, uint32_t rank, uint32_t key)
{
    struct remote *remote = table_find(&link->borrowed, name_key(rank, key));
    if (!remote) {
        remote = must_alloc(sizeof *remote);
        *remote = (struct remote){.references = 1, .link = link, .rank = rank, .key = key};
        must(table_add(&link->borrowed, name_key(rank, key), remote));
        loans_charge(link, 1);
        remote_ask(remote);
    } else if ((remote->state == REMOTE_EARLY || remote->state == REMOTE_MISSING) &&
               worker_now(link->mesh->net.worker) - remote->answered >
                   (remote->state == REMOTE_EARLY ? RETRY_NS : STALE_NS)) {
        remote_ask(remote);
    }
    return remote;
}

void remote_put(struct remote *remote)
{
    if (!remote || --remote->references)
        return;
    if (remote->state == REMOTE_LENT)
        link_send(remote->link, LINK_MESSAGE(RELEASED, released, remote->loan));
    account_refund(&remote->link->mesh->net.account, RESOURCE_LOANS, MAX(remote->piece_count, 1u));
    free(remote->pieces);
    free(remote);
}

void remote_forget(struct remote *remote)
{
    remote_put(table_remove(&remote->link->borrowed, name_key(remote->rank, remote->key)));
}

struct far remote_locate(const struct remote *remote, uint64_t offset, uint64_t *room)
{
    const struct remote_piece *piece = remote->pieces;
    for (uint32_t count = remote->piece_count; count > 1; count -= count / 2)
        if (piece[count / 2].start <= offset)
            piece += count / 2;
    *room = piece->size - (offset - piece->start);
    return (struct far){remote->loan, offset, piece->address + (offset - piece->start), piece->token};
}

static const char *remote_fill(struct remote *remote, const Ferry__Loan *loan)
{
    if (!loan->n_pieces || loan->n_pieces > LIMIT_REGION_SEGMENTS || loan->kind > MEMORY_SERVED)
        return "a loan of a bad shape, or of more than 512 segments";
    remote->pieces = must_alloc(loan->n_pieces * sizeof *remote->pieces);
    for (size_t i = 0; i < loan->n_pieces; i++) {
        const Ferry__LoanPiece *told = loan->pieces[i];
        struct remote_piece *piece = &remote->pieces[i];
        *piece = (struct remote_piece){.start = remote->size, .size = told->size, .address = told->address};
        if (!told->size || told->token.len > TOKEN_BYTES ||
            __builtin_add_overflow(remote->size, told->size, &remote->size))
            return "a loan with a bad piece";
        if (told->token.len)
            memcpy(piece->token, told->token.data, told->token.len);
    }
    remote->piece_count = (uint32_t)loan->n_pieces;
    loans_charge(remote->link, remote->piece_count - 1);
    remote->loan = loan->loan;
    remote->kind = loan->kind;
    remote->skew = loan->skew % 8;
    remote->state = REMOTE_LENT;
    return NULL;
}

const char *loans_hear_loan(struct link *link, const Ferry__Loan *loan)
{
    struct remote *remote = table_find(&link->borrowed, name_key(loan->name->rank, loan->name->key));
    if (!remote)
        return NULL;
    if (remote->state != REMOTE_ASKED || remote->pieces)
        return "a loan that was not asked for";
    if (loan->state == FERRY__LOAN__STATE__LENT)
        return remote_fill(remote, loan);
    remote->state = loan->state == FERRY__LOAN__STATE__EARLY ? REMOTE_EARLY : REMOTE_MISSING;
    remote->answered = worker_now(link->mesh->net.worker);
    return NULL;
}

void loans_hear_revoke(struct link *link, const Ferry__KeyName *name)
{
    remote_put(table_remove(&link->borrowed, name_key(name->rank, name->key)));
}

void loans_note_gone(struct link *link, uint32_t rank)
{
    struct remote *remote;
    TABLE_EACH (&link->borrowed, remote)
        if (remote->rank == rank)
            remote_forget(remote);
}

/* The lender. */

static void loan_send(struct link *link, Ferry__Loan *loan, const struct memory *memory)
{
    Ferry__LoanPiece pieces[LIMIT_REGION_SEGMENTS], *list[LIMIT_REGION_SEGMENTS];
    for (uint32_t i = 0; i < memory->piece_count; i++) {
        const struct piece *piece = &memory->pieces[i];
        ferry__loan_piece__init(list[i] = &pieces[i]);
        pieces[i].size = piece->size;
        pieces[i].address = piece->address;
        if (piece->region)
            pieces[i].token = (ProtobufCBinaryData){TOKEN_BYTES, piece->region->token};
    }
    Ferry__Loan lent = *loan;
    lent.state = FERRY__LOAN__STATE__LENT;
    lent.loan = memory->loan;
    lent.kind = link_reaches(link, memory) ? memory->kind : MEMORY_SERVED;
    lent.skew = memory->skew;
    lent.n_pieces = memory->piece_count;
    lent.pieces = list;
    link_send(link, LINK_MESSAGE(LOAN, loan, &lent));
}

const char *loans_hear_ask(struct link *link, const Ferry__KeyName *name)
{
    const struct mesh *mesh = link->mesh;
    if (name->rank >= mesh->ranks || mesh->node_of[name->rank] != mesh->net.node)
        return "a question about a rank of another node";
    const struct endpoint *endpoint = endpoint_find(mesh, name->rank);
    struct memory *memory = endpoint ? table_find(&endpoint->keys, name->key) : NULL;
    Ferry__KeyName echo = name_make(name->rank, name->key);
    Ferry__Loan loan = FERRY__LOAN__INIT;
    loan.name = &echo;
    if (!memory) {
        /* A rank that is gone has been reported before this answer. */
        bool early = name->key == KEY_ARENA || (endpoint ? endpoint->resuming : mesh->resumed);
        loan.state = early ? FERRY__LOAN__STATE__EARLY : FERRY__LOAN__STATE__MISSING;
        link_send(link, LINK_MESSAGE(LOAN, loan, &loan));
        return NULL;
    }
    if (fence_bars(link, endpoint, memory))
        return NULL;
    if (!table_find(&link->lent, memory->loan)) {
        must(table_add(&link->lent, memory->loan, memory));
        memory->references++;
        loans_charge(link, memory->piece_count);
    }
    loan_send(link, &loan, memory);
    return NULL;
}

static void loan_end(struct link *link, struct memory *memory)
{
    if (memory)
        account_refund(&link->mesh->net.account, RESOURCE_LOANS, memory->piece_count);
    memory_put(memory);
}

void loans_hear_released(struct link *link, uint64_t loan)
{
    loan_end(link, table_remove(&link->lent, loan));
}

void loans_revoke(struct mesh *mesh, const struct memory *memory)
{
    Ferry__KeyName name = name_make(memory->rank, memory->key);
    for (uint32_t node_index = 0; memory->references > 1 && node_index < mesh->net.nodes; node_index++) {
        struct link *link = mesh->links[node_index];
        if (link && table_find(&link->lent, memory->loan))
            link_send(link, LINK_MESSAGE(REVOKE, revoke, &name));
    }
}

void loans_clear(struct link *link)
{
    struct memory *memory;
    struct remote *remote;
    TABLE_EACH (&link->lent, memory)
        loan_end(link, memory);
    TABLE_EACH (&link->borrowed, remote)
        remote_put(remote);
    table_free(&link->lent);
    table_free(&link->borrowed);
}

void *link_reach(struct net_link *net, uint64_t loan, uint64_t offset, uint64_t size, struct memory **hold)
{
    struct link *link = CONTAINER_OF(net, struct link, net);
    struct memory *memory = table_find(&link->lent, loan);
    if (memory && memory_is_exposed(memory) &&
        fence_bars(link, table_find(&link->mesh->endpoints, memory->rank), memory))
        return NULL;
    void *address = memory ? memory_reach(memory, offset, size) : NULL;
    if (address && hold) {
        memory->references++;
        memory->reached++;
        *hold = memory;
    }
    return address;
}

void link_unreach(struct memory *hold)
{
    if (hold)
        hold->reached--;
    memory_put(hold);
}
