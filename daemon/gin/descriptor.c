/* Checks a descriptor's form. */
#include "daemon/gin/descriptor.h"

bool descriptor_normalize(struct descriptor *descriptor, uint32_t own_rank, uint32_t ranks)
{
    bool is_value = descriptor->op == DESCRIPTOR_PUT_VALUE;
    if (descriptor->op < DESCRIPTOR_PUT || descriptor->op > DESCRIPTOR_FLUSH ||
        (is_value && descriptor->size != 4 && descriptor->size != 8))
        return false;
    if (descriptor->op == DESCRIPTOR_FLUSH) {
        descriptor->peer = own_rank;
        descriptor->size = 0;
    }
    if (!descriptor->size || is_value)
        descriptor->local_key = 0;
    if (!descriptor->size)
        descriptor->remote_key = 0;
    else if (!descriptor->remote_key || (!is_value && !descriptor->local_key))
        return false;
    return descriptor->peer < ranks && descriptor->local_key != KEY_BOUNCE &&
           descriptor->remote_key != KEY_BOUNCE && descriptor->signal_key != KEY_BOUNCE;
}
