/* Lets a running program change what is logged, and where. */
#include "ipc/settings.h"
#include "nccl.h"

/* NCCL exports this name too, though no header has it. */
__attribute__((visibility("default"), alias("ncclResetDebugInit"))) void ncclResetDebugInitInternal(void);

void ncclResetDebugInit(void)
{
    setting_reload(SETTING_NCCL_DEBUG_FILE);
    setting_reload(SETTING_NCCL_DEBUG_SUBSYS);
    setting_reload(SETTING_NCCL_DEBUG);
}
