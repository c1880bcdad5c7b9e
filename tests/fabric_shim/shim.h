/*
 * Acts as a hardware provider over the tcp provider on loopback, and aborts if the daemon breaks a rule.
 *
 * FABRIC_SHIM chooses it:
 *   efa-direct  FI_CONTEXT2, FI_MR_LOCAL, virtual addresses, its own keys, and memfds as dma-bufs
 *   efa         the same without dma-bufs, and with no descriptor to wait on
 *   cxi         regions bound to an endpoint, offsets, the caller's keys, and FABRIC_SHIM_AUTH=SERVICE:VNI
 *
 * None has atomics or ordering, nor FI_HMEM, which needs a GPU runtime. The real library's objects are handed
 * out with some of their operations replaced. A domain has one endpoint.
 *
 * A NIC is cut off while a file exists that is named FABRIC_SHIM_DOWN and then as the NIC is. What it has
 * been sent meanwhile arrives afterwards, if its endpoint is still open.
 */
#pragma once

#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_rma.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define REQUIRE(condition)                                                                                   \
    ((condition) ? (void)0 : (fprintf(stderr, "the libfabric shim requires %s\n", #condition), abort()))

enum { MAX_SEND_BYTES = 8192, MAX_RMA_BYTES = 256 << 10, QUEUE_SIZE = 96 };

/* A key is a serial number, this bit, and above it the page at which the region's addresses start. */
enum { KEY_ON_GPU = 1 << 24, KEY_PAGE_SHIFT = 25, PAGE_SHIFT = 12 };

struct region {
    struct fid_mr fid;
    struct fid_mr *real;
    struct domain *domain;
    uintptr_t start; /* as the daemon names it */
    char *bytes;
    size_t size;
    uint64_t access, key;
    bool on_gpu, bound;
};

/* The context of a domain's objects. */
struct domain {
    struct fid_ep *endpoint;
    atomic_uint bound_regions;
    uint64_t random;
    struct operation *operations;
    unsigned transmits;
    struct fi_cq_err_entry error;
    char down_file[512]; /* or empty */
};

extern struct real_ops {
    struct fi_ops_msg *msg;
    struct fi_ops_rma *rma;
    struct fi_ops_cq *cq;
} real_ops;

ssize_t shim_recv(struct fid_ep *endpoint, void *buffer, size_t size, void *descriptor, fi_addr_t from,
                  void *context);
ssize_t shim_sendmsg(struct fid_ep *endpoint, const struct fi_msg *message, uint64_t flags);
ssize_t shim_readmsg(struct fid_ep *endpoint, const struct fi_msg_rma *message, uint64_t flags);
ssize_t shim_writemsg(struct fid_ep *endpoint, const struct fi_msg_rma *message, uint64_t flags);
ssize_t shim_cq_read(struct fid_cq *cq, void *entries, size_t max);
ssize_t shim_cq_readerr(struct fid_cq *cq, struct fi_cq_err_entry *entry, uint64_t flags);

static inline bool domain_is_down(const struct domain *domain)
{
    return *domain->down_file && access(domain->down_file, F_OK) == 0;
}

/* Whether a poll has work that no descriptor announces. */
bool operations_are_held(const struct domain *domain);
void operations_drop(struct domain *domain);
