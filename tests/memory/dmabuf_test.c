/* Device memory as a dma-buf, for a NIC. An emulated GPU's dma-buf is a file, so there its bytes can be read.
 */
#include <criterion/criterion.h>
#include <stdlib.h>
#include <unistd.h>

#include "tests/memory/pair.h"
#include "tests/support/gpu.h"

TestSuite(dmabuf, .init = gpu_require, .timeout = 90);

static void export_check(struct device *device, char *memory, size_t segment, uint64_t mark)
{
    struct memory_range range;
    struct segment_export exported;
    uint64_t found = 0, offset = 0;

    OK(memory_describe(device, memory, segment ? 2 * MIB + 1 : 1, &range));
    CHECKF(!range.unshareable, "%s", range.unshareable);
    for (size_t index = 0; index < segment; index++)
        offset += range.segments[index].size;
    DEVICE_OK(device_upload((char *)range.base + offset, &mark, sizeof mark));
    OK(memory_export_dmabuf(&range, segment, &exported));
    CHECK_EQ(pread(exported.fd, &found, sizeof found, (off_t)exported.offset), sizeof found);
    CHECK_EQ(found, mark);
    close(exported.fd);
    memory_range_clear(&range);
}

static void exports_check(struct rank *rank, struct device *device)
{
    struct device_segment segments[] = {{.size = 2 * MIB}, {.size = 2 * MIB}};
    struct device_range range;
    void *small[2];

    (void)rank;
    /* Small allocations share pages of one dma-buf. */
    for (int index = 0; index < 2; index++) {
        DEVICE_OK(device_alloc(8192, &small[index]));
        export_check(device, small[index], 0, 1 + (uint64_t)index);
    }
    DEVICE_OK(device_range_create(segments, 2, &range));
    export_check(device, range.base, 0, 3);
    export_check(device, range.base, 1, 4);
}

Test(dmabuf, holds_legacy_memory_and_each_segment_of_vmm)
{
    if (!gpu_hip_shim())
        cr_skip_test("only an emulated GPU's dma-buf can be read without a NIC");
    setenv("NCCL_CUMEM_ENABLE", "1", 1);
    solo_run(exports_check);
}
