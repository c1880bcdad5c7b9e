/* Calls each node directly and all at once, so that a silent one, even the hub, hides no other. */
#include "daemon/peers/survey.h"

#include <stdlib.h>

#include "daemon/peers/cluster.h"
#include "daemon/peers/meeting.h"
#include "daemon/report.h"

enum { SURVEY_MS = 2000 };

struct question {
    LIST_ENTRY(question) link;
    struct survey *survey;
    struct channel *channel;
    uint64_t identity;
};

/* It lasts as long as its viewer, who so waits for a silent node once, however many communicators it has. */
struct survey {
    struct client *viewer;
    LIST_HEAD(, question) questions;
    struct event *deadline;
    uint64_t next;
    struct table silent; /* by identity */
};

static void question_free(struct question *question)
{
    channel_close(question->channel, true);
    LIST_REMOVE(question, link);
    free(question);
}

static void survey_finish(struct survey *survey)
{
    for (struct question *question = LIST_FIRST(&survey->questions), *next; question; question = next) {
        next = LIST_NEXT(question, link);
        if (!table_find(&survey->silent, question->identity))
            must(table_add(&survey->silent, question->identity, survey));
        question_free(question);
    }
    event_del(survey->deadline);
    Ferry__Report report = FERRY__REPORT__INIT;
    report.next = survey->next;
    client_reply(survey->viewer, NOTICE(REPORT, report, &report));
}

static void question_settle(struct question *question)
{
    struct survey *survey = question->survey;
    question_free(question);
    if (LIST_EMPTY(&survey->questions))
        survey_finish(survey);
}

static const char *on_heard(void *owner, Ferry__Dispatch *message)
{
    struct question *question = owner;
    if (message->body_case != FERRY__DISPATCH__BODY_REPORT ||
        ferry__dispatch__get_packed_size(message) > WIRE_PIECE_BYTES)
        return "it sent something other than a report";
    report_send_piece(question->survey->viewer, message->report);
    if (!message->report->partial)
        question_settle(question);
    return NULL;
}

static void on_lost(void *owner, const struct loss *loss)
{
    (void)loss;
    struct question *question = owner;
    question->channel = NULL;
    question_settle(question);
}

static void on_deadline(int fd, short what, void *argument)
{
    (void)fd, (void)what;
    survey_finish(argument);
}

static void question_ask(struct survey *survey, struct summons summons)
{
    static const struct channel_handlers handlers = {on_heard, on_lost};
    if (table_find(&survey->silent, summons.callee))
        return;
    summons.timeout_ms = summons.reach.peer_ms = 2 * SURVEY_MS;
    struct question *question = must_alloc(sizeof *question);
    *question = (struct question){.survey = survey, .identity = summons.callee};
    question->channel = channel_dial(&summons, &handlers, question);
    LIST_INSERT_HEAD(&survey->questions, question, link);
}

/* A severed cluster's one other site can have more ranks than a piece holds. */
static void site_recall(struct client *viewer, const struct cluster *cluster, uint32_t site)
{
    struct outline outline;
    outline_start(&outline, cluster->comm, cluster->sites[site].host);
    for (uint32_t rank = 0; rank < cluster->comm->ranks; rank++) {
        if (cluster->node_of[rank] != site)
            continue;
        if (outline.row.n_ranks == LIMIT_LOCAL_RANKS) {
            report_send_piece(viewer, &outline.row);
            outline.row.n_ranks = 0;
        }
        outline_add(&outline, rank, cluster->pids[rank],
                    cluster->gone[rank] ? FERRY__RANK_REPORT__STATE__GONE
                                        : FERRY__RANK_REPORT__STATE__UNHEARD)
            ->departure = cluster->gone[rank];
    }
    report_send_piece(viewer, &outline.row);
}

static void guest_outline(struct outline *outline, const struct comm *comm, const Ferry__Site *site)
{
    outline_start(outline, comm, site->host);
    outline->row.has_partial = outline->row.partial = true;
    for (size_t at = 0; at < site->n_seats; at++)
        outline_add(outline, site->seats[at]->rank, site->seats[at]->pid, FERRY__RANK_REPORT__STATE__PRESENT);
}

static void guests_recall(struct client *viewer, const struct comm *comm)
{
    const void *cursor = NULL;
    for (const Ferry__Site *site; (site = meeting_next_site(comm, &cursor));) {
        struct outline outline;
        guest_outline(&outline, comm, site);
        report_send_piece(viewer, &outline.row);
    }
}

void survey_start(struct client *viewer, const struct comm *comm, uint64_t next)
{
    const struct cluster *cluster = comm->cluster;
    struct survey *survey = viewer->survey;
    if (!survey) {
        survey = viewer->survey = must_alloc(sizeof *survey);
        *survey = (struct survey){.viewer = viewer, .deadline = must_event(-1, 0, on_deadline, survey)};
    }
    survey->next = next;
    guests_recall(viewer, comm);
    if (comm->petition)
        question_ask(survey, petition_census(comm));
    for (uint32_t site = 0; cluster && site < cluster->nodes; site++) {
        if (site == cluster->node)
            continue;
        site_recall(viewer, cluster, site);
        if (cluster->sites[site].live)
            question_ask(survey, cluster_summons(cluster, site, FERRY__GREETING__PURPOSE__SURVEY));
    }
    if (LIST_EMPTY(&survey->questions))
        survey_finish(survey);
    else
        event_arm(survey->deadline, SURVEY_MS);
}

bool survey_is_running(const struct client *viewer)
{
    return viewer->survey && !LIST_EMPTY(&viewer->survey->questions);
}

void survey_forget(struct client *viewer)
{
    struct survey *survey = viewer->survey;
    if (!survey)
        return;
    if (survey_is_running(viewer))
        survey_finish(survey);
    event_free(survey->deadline);
    table_free(&survey->silent);
    free(survey);
}

void survey_answer(const struct comm *comm, const Ferry__Greeting *greeting, int socket)
{
    struct outline outline;
    struct channel *channel = channel_adopt(socket, greeting, &comm->reach, NULL, NULL);
    const void *cursor = NULL;
    for (const Ferry__Site *site; (site = meeting_next_site(comm, &cursor));) {
        guest_outline(&outline, comm, site);
        channel_send(channel, DISPATCH(REPORT, report, &outline.row));
    }
    outline_own(&outline, comm);
    channel_send(channel, DISPATCH(REPORT, report, &outline.row));
    channel_close(channel, false);
}
