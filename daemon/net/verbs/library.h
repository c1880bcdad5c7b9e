/* The functions of libibverbs, which the daemon loads when it first looks for an RDMA NIC. */
#pragma once

#include <infiniband/verbs.h>
#include <stdbool.h>

/* clang-format off */
#define IBV_FUNCTIONS(X) \
    X(get_device_list) X(free_device_list) X(open_device) X(close_device) X(query_device) \
    X(get_async_event) X(ack_async_event) X(event_type_str) X(wc_status_str) X(alloc_pd) X(dealloc_pd) \
    X(reg_mr_iova2) X(reg_dmabuf_mr) X(dereg_mr) X(create_comp_channel) X(destroy_comp_channel) X(create_cq) \
    X(destroy_cq) X(get_cq_event) X(ack_cq_events) X(create_qp) X(modify_qp) X(destroy_qp) X(query_ece) X(set_ece)
/* clang-format on */

/* Posting, polling and querying a port need no symbol: they go through the device's context. */
extern struct ibv_functions {
#define IBV_FIELD(name) __typeof__(ibv_##name) *(name);
    IBV_FUNCTIONS(IBV_FIELD)
#undef IBV_FIELD
    __typeof__(_ibv_query_gid_table) *query_gid_table;
} ibv;

/* For the control thread. After a failure it may be tried again. `reason` holds LIMIT_REASON_BYTES. */
bool libibverbs_load(char *reason);
