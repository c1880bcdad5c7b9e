/* Validates a WQE. */
#include "daemon/rma/wqe.h"

bool wqe_normalize(struct wqe *wqe, uint32_t own_rank, uint32_t ranks)
{
    bool is_value = wqe->op == WQE_PUT_VALUE;
    if (wqe->op < WQE_PUT || wqe->op > WQE_FLUSH || (is_value && wqe->size != 4 && wqe->size != 8))
        return false;
    if (wqe->op == WQE_FLUSH) {
        wqe->peer = own_rank;
        wqe->size = 0;
    }
    if (!wqe->size || is_value)
        wqe->local_key = 0;
    if (!wqe->size)
        wqe->remote_key = 0;
    else if (!wqe->remote_key || (!is_value && !wqe->local_key))
        return false;
    return wqe->peer < ranks && wqe->local_key != KEY_BOUNCE && wqe->remote_key != KEY_BOUNCE &&
           wqe->signal_key != KEY_BOUNCE;
}
