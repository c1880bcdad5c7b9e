/* The emulated NICs and their memory regions. */
#include "tests/emulated_nic/device.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "daemon/base/daemon.h"

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's names. */
void *__real_sealed_map_at(int fd, uint64_t offset, size_t size, bool writable);
void *__wrap_sealed_map_at(int fd, uint64_t offset, size_t size, bool writable);
int __real_munmap(void *address, size_t size);
int __wrap_munmap(void *address, size_t size);
struct transport __wrap_transport_verbs;
/* NOLINTEND(bugprone-reserved-identifier) */

static_assert(sizeof(struct emulated_rkey) <= PACKED_RKEY_BYTES, "it is a packed_rkey");

/* A transport is given only the address of host memory, so this keeps the file behind each mapping. */

struct mapped_file {
    LIST_ENTRY(mapped_file) entry;
    char *address;
    size_t size;
    int fd;
};

static LIST_HEAD(, mapped_file) mapped_files;
static pthread_mutex_t mapped_files_lock = PTHREAD_MUTEX_INITIALIZER;

static struct mapped_file *mapped_file_find(const char *address)
{
    struct mapped_file *file;
    LIST_FOREACH (file, &mapped_files, entry)
        if (file->address <= address && address < file->address + file->size)
            break;
    return file;
}

void *__wrap_sealed_map_at(int fd, uint64_t offset, size_t size, bool writable)
{
    char *address = __real_sealed_map_at(fd, offset, size, writable);
    if (!address)
        return NULL;
    struct mapped_file *file = must_alloc(sizeof *file);
    *file = (struct mapped_file){.address = address, .size = size, .fd = fcntl(fd, F_DUPFD_CLOEXEC, 0)};
    pthread_mutex_lock(&mapped_files_lock);
    LIST_INSERT_HEAD(&mapped_files, file, entry);
    pthread_mutex_unlock(&mapped_files_lock);
    return address;
}

int __wrap_munmap(void *address, size_t size)
{
    pthread_mutex_lock(&mapped_files_lock);
    struct mapped_file *file = mapped_file_find(address);
    if (file) {
        LIST_REMOVE(file, entry);
        close(file->fd);
        free(file);
    }
    pthread_mutex_unlock(&mapped_files_lock);
    return __real_munmap(address, size);
}

bool peer_file_map(struct peer_file *file, int pid, int fd, uint64_t inode)
{
    char path[64];
    struct stat status;
    snprintf(path, sizeof path, "/proc/%d/fd/%d", pid, fd);
    int own = open(path, O_RDWR | O_CLOEXEC);
    if (own < 0)
        return false;
    errno = ESTALE;
    char *bytes = fstat(own, &status) == 0 && (!inode || status.st_ino == inode)
                      ? mmap(NULL, (size_t)status.st_size, PROT_READ | PROT_WRITE, MAP_SHARED, own, 0)
                      : MAP_FAILED;
    close(own);
    if (bytes != MAP_FAILED)
        *file = (struct peer_file){bytes, (size_t)status.st_size};
    return bytes != MAP_FAILED;
}

/* NICs. */

static struct emulated_nics *nics;
static int nics_fd;
static bool maps_dmabufs;

static void nics_make(void)
{
    const char *text = getenv("EMULATED_NICS");
    must((nics_fd = memfd_create("ferry-emulated-nics", MFD_CLOEXEC)) >= 0 &&
         !ftruncate(nics_fd, sizeof *nics));
    must((nics = mmap(NULL, sizeof *nics, PROT_READ | PROT_WRITE, MAP_SHARED, nics_fd, 0)) != MAP_FAILED);
    if (!text || !model_parse(text, nics))
        nics->count = 0;
}

static size_t nics_describe(struct nic *list, size_t max)
{
    if (!nics)
        nics_make();
    size_t count = MIN(nics->count, max);
    for (size_t i = 0; i < count; i++) {
        list[i] = (struct nic){.provider = "emulated",
                               .megabits = (uint32_t)(8000 / nics->list[i].out.ns_per_byte + 0.5),
                               .up = true,
                               .reaches_gpu = !copies_payloads || maps_dmabufs};
        snprintf(list[i].name, sizeof list[i].name, "emu%zu", i);
    }
    return count;
}

static struct net_iface *iface_open(const struct nic_request *request, char *reason)
{
    struct nic list[EMULATED_MAX_NICS];
    if (!nics_describe(list, EMULATED_MAX_NICS)) {
        snprintf(reason, LIMIT_REASON_BYTES,
                 "EMULATED_NICS must list 1 to %d NICs, each as GBPS[/RECEIVING_GBPS][@MICROSECONDS]",
                 EMULATED_MAX_NICS);
        errno = ENETDOWN;
        return NULL;
    }
    uint32_t index = (request->local_rank + request->shift) % nics->count;
    const char *wanted = nic_request_text(request, "NCCL_IB_HCA");
    for (uint32_t at = 0; wanted && at < nics->count; at++)
        index = strcmp(list[at].name, wanted) == 0 ? at : index;
    struct emulated_iface *iface = must_alloc(sizeof *iface);
    *iface = (struct emulated_iface){{.nic = list[index], .domain = &nics->list[index]}, &nics->list[index]};
    const char *sysfs = getenv("EMULATED_NIC_SYSFS");
    if (sysfs)
        snprintf(iface->net.device, sizeof iface->net.device, "%s/emu%u", sysfs, index);
    return &iface->net;
}

static void iface_close(struct net_iface *iface)
{
    free(iface);
}

static void region_close(struct net_region *net)
{
    struct emulated_region *region = CONTAINER_OF(net, struct emulated_region, net);
    if (region->file.bytes)
        munmap(region->file.bytes, region->file.size);
    if (region->dmabuf >= 0)
        close(region->dmabuf);
    free(region);
}

static struct net_region *region_open(struct net_iface *iface, const struct region_request *request,
                                      char *reason)
{
    const struct emulated_nic *nic = iface->domain;
    struct emulated_rkey rkey = {.pid = getpid(), .nics_fd = nics_fd, .nic = (uint32_t)(nic - nics->list)};
    struct emulated_region *region = must_alloc(sizeof *region);
    struct stat status = {0};
    *region = (struct emulated_region){.net.base = request->offset, .dmabuf = -1};
    if (request->address) {
        pthread_mutex_lock(&mapped_files_lock);
        rkey.fd = mapped_file_find(request->address)->fd;
        pthread_mutex_unlock(&mapped_files_lock);
    } else if (maps_dmabufs) {
        rkey.fd = region->dmabuf = fcntl(request->fd, F_DUPFD_CLOEXEC, 0);
    }
    if ((request->address || maps_dmabufs) &&
        (fstat(rkey.fd, &status) != 0 ||
         (!request->address && !peer_file_map(&region->file, rkey.pid, rkey.fd, 0)))) {
        snprintf(reason, LIMIT_REASON_BYTES, "%s",
                 rkey.fd < 0 ? accounts_out_of_descriptors() : "the emulated NIC cannot map this dma-buf");
        region_close(&region->net);
        return NULL;
    }
    rkey.inode = status.st_ino;
    region->file.size = (size_t)status.st_size;
    memcpy(region->net.packed_rkey, &rkey, sizeof rkey);
    return &region->net;
}

/* Its adds are the CPU's, so signals within the node do not need it. */
__attribute__((constructor)) static void verbs_replace(void)
{
    static struct transport_info info;
    info = transport_infos[TRANSPORT_VERBS];
    info.capabilities &= ~TRANSPORT_CAP_NIC_ATOMICS;
    __wrap_transport_verbs = (struct transport){.info = &info,
                                                .nics = nics_describe,
                                                .iface_open = iface_open,
                                                .iface_close = iface_close,
                                                .region_open = region_open,
                                                .region_close = region_close,
                                                .comm_open = emulated_comm_open,
                                                .comm_close = emulated_comm_close,
                                                .progress = emulated_progress,
                                                .arm = emulated_arm,
                                                .link_open = emulated_link_open,
                                                .link_close = emulated_link_close,
                                                .post = emulated_post,
                                                .on_message = emulated_on_message};
    const char *copy = getenv("EMULATED_NIC_COPY");
    copies_payloads = copy;
    maps_dmabufs = copy && strcmp(copy, "gpu") == 0;
    payload_log = getenv("EMULATED_NIC_LOG");
}
