/* The links that a run can cut: a network namespace for each node and a bridge between them, which end with
 * their processes. In the guests, it is the interface of the first RDMA NIC instead. */
#pragma once

#include "tests/campaign/script.h"

struct wiring {
    int nodes;             /* that have a namespace */
    int rooms[MOST_NODES]; /* descriptors of those */
    int socket;            /* in the namespace of `port`, or for a partial cut in the victim's */
    int far_node;          /* as in the script */
    char port[16];         /* the interface that joins the victim's node to the others */
    char spare_port[16];   /* the same after wiring_add_spare() */
};

/* Whether this process may make namespaces. */
bool wiring_is_possible(void);

/* Moves the caller into a namespace of its own, unless this is a guest. */
struct wiring wiring_open(const struct script *script);
void wiring_close(const struct wiring *wiring);

/* Joins the namespaces by a second bridge, and lets the ranks use it. */
void wiring_add_spare(struct wiring *wiring);

/* Sets `port`, `spare_port` or a guest's interface up or down. */
void wiring_switch(const struct wiring *wiring, const char *interface, bool up);

/* For a rank, before it starts a thread. */
void wiring_enter(const struct wiring *wiring, int node);

/* Fit for a signal handler. */
void wiring_cut(const struct wiring *wiring);

/* Returns once every node can reach every other again. */
void wiring_heal(const struct wiring *wiring);
