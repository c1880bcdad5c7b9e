/* Sorts the ioctls of /dev/kfd, and answers those that need no state. */
#include <errno.h>
#include <sys/ioctl.h>

#include "tests/emulator/driver/driver.h"
#include "tests/emulator/gpu/gpu.h"

#define KFD(name) _IOC_NR(AMDKFD_IOC_##name)
enum { EXPORT_DMABUF = 0x24, RUNTIME_ENABLE = 0x25, IPC_IMPORT = 0x80, IPC_EXPORT = 0x81 };

struct runtime_enable_args {
    uint64_t r_debug;
    uint32_t mode_mask, capabilities_mask;
};

/* If the driver claims to write core dumps, ROCr leaves none behind after a trap. */
#define CAPABILITY_CORE_DUMP 0x80000000u

static int clocks_read(struct kfd_ioctl_get_clock_counters_args *args)
{
    args->cpu_clock_counter = args->system_clock_counter = nanoseconds_now();
    args->gpu_clock_counter = args->cpu_clock_counter / WALL_CLOCK_NANOSECONDS;
    args->system_clock_freq = 1000000000;
    return 0;
}

static int apertures_list(struct kfd_ioctl_get_process_apertures_new_args *args)
{
    struct kfd_process_device_apertures *list = (void *)args->kfd_process_device_apertures_ptr;

    args->num_of_nodes = (uint32_t)settings_get()->gpus;
    for (uint32_t gpu = 0; list && gpu < args->num_of_nodes; gpu++)
        list[gpu] = (struct kfd_process_device_apertures){
            .lds_base = APERTURE_LDS,
            .lds_limit = APERTURE_LDS + UINT32_MAX,
            .scratch_base = APERTURE_SCRATCH,
            .scratch_limit = APERTURE_SCRATCH + UINT32_MAX,
            .gpuvm_base = 0x10000,
            .gpuvm_limit = ((uint64_t)1 << 47) - 1,
            .gpu_id = FIRST_GPU_ID + gpu,
        };
    return 0;
}

static int memory_call(unsigned number, void *argument)
{
    struct kfd_ioctl_import_dmabuf_args *import = argument;
    struct export_dmabuf_args *export = argument;
    struct kfd_ioctl_get_available_memory_args *available = argument;

    switch (number) {
    case KFD(ALLOC_MEMORY_OF_GPU):
        return memory_alloc(argument);
    case KFD(FREE_MEMORY_OF_GPU):
        return memory_free(((struct kfd_ioctl_free_memory_of_gpu_args *)argument)->handle);
    case KFD(MAP_MEMORY_TO_GPU):
    case KFD(UNMAP_MEMORY_FROM_GPU):
        return memory_map(argument, number == KFD(MAP_MEMORY_TO_GPU));
    case KFD(GET_DMABUF_INFO):
        return memory_describe(argument);
    case KFD(IMPORT_DMABUF):
        return memory_import((int)import->dmabuf_fd, import->va_addr, (uint64_t *)&import->handle);
    case EXPORT_DMABUF:
        return memory_export(export->handle, &export->dmabuf_fd);
    case IPC_EXPORT:
        return memory_ipc_export(argument);
    case IPC_IMPORT:
        return memory_ipc_import(argument);
    case KFD(AVAILABLE_MEMORY):
        available->available = memory_available((int)available->gpu_id - FIRST_GPU_ID);
        return 0;
    default:
        return EINVAL;
    }
}

int kfd_call(unsigned number, void *argument)
{
    /* The arguments that name one queue or one event begin with its id. */
    uint32_t *first = argument;

    switch (number) {
    case KFD(GET_VERSION):
        *(struct kfd_ioctl_get_version_args *)argument = (struct kfd_ioctl_get_version_args){1, 15};
        return 0;
    case KFD(GET_CLOCK_COUNTERS):
        return clocks_read(argument);
    case KFD(GET_PROCESS_APERTURES_NEW):
        return apertures_list(argument);
    case KFD(SET_XNACK_MODE):
        *first = (int32_t)*first > 0; /* a negative value only asks */
        return 0;
    case RUNTIME_ENABLE:
        ((struct runtime_enable_args *)argument)->capabilities_mask = CAPABILITY_CORE_DUMP;
        return 0;
    case KFD(CREATE_QUEUE):
        return queue_create(argument);
    case KFD(UPDATE_QUEUE):
        return queue_update(argument);
    case KFD(DESTROY_QUEUE):
        return queue_destroy(*first);
    case KFD(CREATE_EVENT):
        return event_create(argument);
    case KFD(DESTROY_EVENT):
        return event_destroy(*first);
    case KFD(SET_EVENT):
    case KFD(RESET_EVENT):
        return event_set(*first, number == KFD(SET_EVENT));
    case KFD(WAIT_EVENTS):
        return events_wait(argument);
    case KFD(SET_MEMORY_POLICY):
    case KFD(SET_SCRATCH_BACKING_VA):
    case KFD(SET_TRAP_HANDLER):
    case KFD(ACQUIRE_VM):
    case KFD(SET_CU_MASK):
    case KFD(ALLOC_QUEUE_GWS):
        return 0;
    default:
        return memory_call(number, argument);
    }
}
