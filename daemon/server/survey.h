/* Asks a communicator's other nodes about their ranks. */
#pragma once

#include "daemon/server/report.h"

struct survey_handlers {
    piece_function *piece;
    /* May be called before the function that started the batch returns. With `more`, call survey_continue().
     */
    void (*batch_ended)(void *owner, bool more);
};

struct survey {
    const struct survey_handlers *handlers;
    void *owner;
    LIST_HEAD(, node_query) node_queries;
    struct event *deadline;
    uint64_t alias; /* of the communicator */
    Ferry__PeerHello__Purpose purpose;
    const Ferry__PeerMsg *request;
    int64_t asked;      /* in monotonic_ms(): where the nodes' slices of time end. The owner may change it. */
    uint32_t next_node; /* where the next batch starts, or 0 if there is none */
    struct table silent; /* by identity: nodes that did not answer, and are not asked again */
};

void survey_init(struct survey *survey, const struct survey_handlers *handlers, void *owner);

/* Calls no handler. */
void survey_clear(struct survey *survey);

/* Gives what is known here of other nodes' ranks, and then their replies. `request` is NULL unless the
 * purpose is REQUEST, and must last to the end. */
void survey_start(struct survey *survey, const struct comm *comm, Ferry__PeerHello__Purpose purpose,
                  const Ferry__PeerMsg *request);
void survey_continue(struct survey *survey);
bool survey_is_running(const struct survey *survey);

/* Asks one node, and allows it the time for a survey of its own. */
void survey_ask(struct survey *survey, const struct comm *comm, uint32_t other,
                const Ferry__PeerMsg *request);

/* The report on a node that has joined a forming communicator. */
void joiner_describe(struct node_report *report, const struct comm *comm, const Ferry__NodeInfo *node_info);
