/* The root's list of the ranks that have joined, on whichever node. */
#include "daemon/peers/meeting.h"

#include <stdlib.h>
#include <string.h>

#include "daemon/listener.h"
#include "daemon/missing.h"
#include "daemon/peers/proof.h"
#include "daemon/rendezvous.h"

/* A node. Its site has no seats until its first rank arrives. */
struct guest {
    LIST_ENTRY(guest) link;
    struct comm *comm;
    struct channel *channel; /* NULL for the root itself */
    Ferry__Site site;
    struct address address;
    Ferry__Seat seats[LIMIT_LOCAL_RANKS], *list[LIMIT_LOCAL_RANKS];
};

struct meeting {
    LIST_HEAD(, guest) guests;
    struct guest *own;
    struct table by_rank; /* guests */
    size_t sites;
    bool spans; /* it has had a guest from another node, and keeps the daemon running */
};

void arrival_describe(const struct member *member, struct arrival *arrival)
{
    struct comm *comm = member->comm;
    *arrival = (struct arrival){FERRY__ARRIVAL__INIT, FERRY__SITE__INIT, FERRY__SEAT__INIT, &arrival->seat};
    arrival->seat.rank = comm->seats[member->rank].rank;
    arrival->seat.process = member->client->process;
    arrival->seat.pid = member->client->pid;
    arrival->site.identity = node.identity;
    arrival->site.host = node.host;
    arrival->site.address =
        (ProtobufCBinaryData){sizeof comm->reach.address, (uint8_t *)&comm->reach.address};
    arrival->site.n_seats = 1;
    arrival->site.seats = &arrival->seats;
    arrival->message.ranks = comm->ranks;
    arrival->message.site = &arrival->site;
}

void channel_dismiss(struct channel *channel, const struct comm *comm)
{
    Ferry__Refusal refusal = FERRY__REFUSAL__INIT;
    refusal.kind = comm->formed ? FERRY__REFUSAL__KIND__USAGE : comm->failure_kind;
    refusal.text = comm->formed ? (char *)id_is_spent : comm->failure;
    if (channel && refusal.text)
        channel_send(channel, DISPATCH(REFUSAL, refusal, &refusal));
    channel_close(channel, false);
}

static struct guest *guest_new(struct comm *comm)
{
    if (!comm->meeting)
        comm->meeting = must_alloc(sizeof *comm->meeting);
    struct guest *guest = must_alloc(sizeof *guest);
    guest->comm = comm;
    ferry__site__init(&guest->site);
    guest->site.host = NULL;
    LIST_INSERT_HEAD(&comm->meeting->guests, guest, link);
    return guest;
}

static void guest_free(struct guest *guest)
{
    LIST_REMOVE(guest, link);
    free(guest->site.host);
    free(guest);
}

static void meeting_free(struct meeting *meeting, const struct comm *comm)
{
    for (struct guest *guest = LIST_FIRST(&meeting->guests), *next; guest; guest = next) {
        next = LIST_NEXT(guest, link);
        channel_dismiss(guest->channel, comm);
        guest_free(guest);
    }
    if (meeting->spans)
        listener_hold(false);
    table_free(&meeting->by_rank);
    free(meeting);
}

void meeting_end(struct comm *comm)
{
    if (comm->meeting)
        meeting_free(comm->meeting, comm);
    comm->meeting = NULL;
}

/* Forming. */

static int seats_compare(const void *one, const void *other)
{
    return (int)(*(Ferry__Seat *const *)one)->rank - (int)(*(Ferry__Seat *const *)other)->rank;
}

static int sites_compare(const void *one, const void *other)
{
    return seats_compare((*(Ferry__Site *const *)one)->seats, (*(Ferry__Site *const *)other)->seats);
}

static void roll_send(struct meeting *meeting, Ferry__Site **sites, uint8_t *salt)
{
    struct bundle bundle = {0};
    Ferry__Roll roll = FERRY__ROLL__INIT;
    roll.salt = (ProtobufCBinaryData){PROTOCOL_SECRET_BYTES, salt};
    for (size_t first = 0; first < meeting->sites; first += roll.n_sites) {
        roll.sites = sites + first;
        roll.n_sites = sites_fitting(roll.sites, meeting->sites - first);
        roll.has_salt = first + roll.n_sites == meeting->sites;
        bundle_add(&bundle, DISPATCH(ROLL, roll, &roll));
    }
    struct guest *guest;
    LIST_FOREACH (guest, &meeting->guests, link) {
        if (guest->channel && guest->site.n_seats) {
            channel_send_bundle(guest->channel, &bundle);
            channel_close(guest->channel, false);
            guest->channel = NULL;
        }
    }
    bundle_free(&bundle);
}

static void meeting_conclude(struct comm *comm)
{
    struct meeting *meeting = comm->meeting;
    Ferry__Site **sites = must_alloc(meeting->sites * sizeof(Ferry__Site *));
    size_t count = 0;
    struct guest *guest;
    LIST_FOREACH (guest, &meeting->guests, link) {
        qsort(guest->list, guest->site.n_seats, sizeof(Ferry__Seat *), seats_compare);
        if (guest->site.n_seats)
            sites[count++] = &guest->site;
    }
    qsort(sites, count, sizeof(Ferry__Site *), sites_compare);

    uint8_t salt[PROTOCOL_SECRET_BYTES];
    secret_draw(salt);
    if (meeting->spans)
        roll_send(meeting, sites, salt);
    comm->meeting = NULL;
    rendezvous_form(comm, sites, count, salt);
    meeting_free(meeting, comm);
    free(sites);
}

/* Arriving. */

static const Ferry__Seat *guest_seat(const struct guest *guest, uint32_t rank)
{
    const Ferry__Seat *seat = guest->seats;
    while (seat->rank != rank)
        seat++;
    return seat;
}

/* Returns NULL, or a mistake for the caller to free. */
static char *arrival_judge(const struct guest *guest, const Ferry__Arrival *arrival)
{
    const struct comm *comm = guest->comm;
    const Ferry__Seat *seat = arrival->site->seats[0];
    const struct guest *first = table_next(&comm->meeting->by_rank, &(struct table_cursor){0});
    const struct guest *rival = table_find(&comm->meeting->by_rank, seat->rank);
    if (first && arrival->ranks != comm->ranks)
        return must_format(
            "ranks disagree on nranks: rank %u (host %s, pid %d) says %u, and rank %u (host %s, "
            "pid %d) says %u",
            first->seats->rank, first->site.host, first->seats->pid, comm->ranks, seat->rank,
            arrival->site->host, seat->pid, arrival->ranks);
    if (rival)
        return must_format("rank %u was taken twice, by pid %d on host %s and by pid %d on host %s",
                           seat->rank, guest_seat(rival, seat->rank)->pid, rival->site.host, seat->pid,
                           arrival->site->host);
    if (guest->site.n_seats == LIMIT_LOCAL_RANKS)
        return must_format("a communicator may have at most %d ranks on one node", LIMIT_LOCAL_RANKS);
    return NULL;
}

static void guest_seat_add(struct guest *guest, const Ferry__Site *site)
{
    struct meeting *meeting = guest->comm->meeting;
    size_t at = guest->site.n_seats++;
    if (at == 0) {
        guest->address = address_read(site->address);
        guest->site.identity = site->identity;
        guest->site.host = must_copy(site->host, LIMIT_NAME_BYTES);
        guest->site.address = (ProtobufCBinaryData){sizeof guest->address, (uint8_t *)&guest->address};
        guest->site.seats = guest->list;
        meeting->sites++;
    }
    Ferry__Seat *seat = guest->list[at] = &guest->seats[at];
    ferry__seat__init(seat);
    seat->rank = site->seats[0]->rank;
    seat->process = site->seats[0]->process;
    seat->pid = site->seats[0]->pid;
    must(table_add(&meeting->by_rank, seat->rank, guest));
}

static void guest_arrive(struct guest *guest, const Ferry__Arrival *arrival)
{
    struct comm *comm = guest->comm;
    char *mistake = arrival_judge(guest, arrival);
    if (mistake) {
        rendezvous_fail(comm, FERRY__REFUSAL__KIND__USAGE, mistake);
        return;
    }
    comm->ranks = arrival->ranks;
    guest_seat_add(guest, arrival->site);
    id_review(comm);
    if (comm->meeting->by_rank.count == comm->ranks)
        meeting_conclude(comm);
}

void meeting_attend(struct member *member, uint32_t ranks)
{
    struct comm *comm = member->comm;
    struct arrival arrival;
    arrival_describe(member, &arrival);
    arrival.message.ranks = ranks;
    struct guest *own = comm->meeting && comm->meeting->own ? comm->meeting->own : guest_new(comm);
    comm->meeting->own = own;
    if (comm->meeting->spans)
        rendezvous_note_spanning(member);
    guest_arrive(own, &arrival.message);
}

static const char *on_heard(void *owner, Ferry__Dispatch *message)
{
    struct guest *guest = owner;
    if (message->body_case == FERRY__DISPATCH__BODY_ARRIVAL)
        guest_arrive(guest, message->arrival);
    else if (message->body_case == FERRY__DISPATCH__BODY_REFUSAL)
        rendezvous_fail(guest->comm, message->refusal->kind, must_format("%s", message->refusal->text));
    else if (message->body_case == FERRY__DISPATCH__BODY_MISSING)
        missing_answer(guest->comm, guest->channel);
    else if (message->body_case == FERRY__DISPATCH__BODY_WITHDRAW && !guest->comm->ranks)
        id_withdraw(guest->comm);
    else
        return "it sent a message out of turn";
    return NULL;
}

static void on_lost(void *owner, const struct loss *loss)
{
    struct guest *guest = owner;
    struct comm *comm = guest->comm;
    guest->channel = NULL;
    if (guest->site.n_seats) {
        rendezvous_fail(
            comm, FERRY__REFUSAL__KIND__REMOTE,
            must_format("rank %u (host %s, pid %d) lost its daemon before all ranks had joined: %s",
                        guest->seats->rank, guest->site.host, guest->seats->pid, loss->why));
        return;
    }
    guest_free(guest);
    if (LIST_EMPTY(&comm->meeting->guests))
        meeting_end(comm);
    id_review(comm);
}

void meeting_admit(struct comm *comm, const Ferry__Greeting *greeting, int socket)
{
    static const struct channel_handlers handlers = {on_heard, on_lost};
    if (comm->formed || comm->failure) {
        channel_dismiss(channel_adopt(socket, greeting, &comm->reach, NULL, NULL), comm);
        return;
    }
    struct guest *guest = guest_new(comm);
    guest->channel = channel_adopt(socket, greeting, &comm->reach, &handlers, guest);
    id_review(comm);
    if (comm->meeting->spans)
        return;
    comm->meeting->spans = true;
    listener_hold(true);
    const struct member *member;
    COMM_EACH_MEMBER (comm, member)
        rendezvous_note_spanning(member);
}

bool meeting_has_rank(const struct comm *comm, uint32_t rank)
{
    return table_find(&comm->meeting->by_rank, rank);
}

const Ferry__Site *meeting_next_site(const struct comm *comm, const void **cursor)
{
    const struct guest *guest = *cursor;
    if (!comm->meeting)
        return NULL;
    guest = guest ? LIST_NEXT(guest, link) : LIST_FIRST(&comm->meeting->guests);
    while (guest && (!guest->channel || !guest->site.n_seats))
        guest = LIST_NEXT(guest, link);
    *cursor = guest;
    return guest ? &guest->site : NULL;
}
