/* HIP spins while it waits for a GPU. Here that would take the cores from the GPUs, so its waits sleep. */
#include <dlfcn.h>
#include <hsa/hsa.h>

#include "tests/emulator/emulator.h"

EXPORTED hsa_signal_value_t hsa_signal_wait_scacquire(hsa_signal_t signal, hsa_signal_condition_t condition,
                                                      hsa_signal_value_t compare_value, uint64_t timeout_hint,
                                                      hsa_wait_state_t wait_state_hint)
{
    static __typeof__(hsa_signal_wait_scacquire) *_Atomic original;

    (void)wait_state_hint;
    if (!original)
        original = dlsym(dlopen("libhsa-runtime64.so.1", RTLD_LAZY | RTLD_NOLOAD), __func__);
    return original(signal, condition, compare_value, timeout_hint, HSA_WAIT_STATE_BLOCKED);
}
