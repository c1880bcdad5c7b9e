/* The discovery of links, on made-up sysfs trees and a mock of NVML. GPU n is at the bus 0x10 * (n + 1). */
#include "libclient/topo/gpu_probe.h"
#include "libclient/topo/links.h"
#include "tests/support/random.h"
#include "tests/support/sandbox.h"
#include "tests/support/sysfs.h"

#include <criterion/criterion.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

TestSuite(links, .init = sandbox_open, .timeout = 30);

static struct links links;

/* `gpus` has the digit of each rank's GPU. */
static enum link_kind discover(const char *backend, const char *gpus)
{
    static struct gpu_probe probes[LIMIT_LOCAL_RANKS];
    const struct gpu_probe *pointers[LIMIT_LOCAL_RANKS];
    uint32_t ranks = (uint32_t)strlen(gpus);

    for (uint32_t rank = 0; rank < ranks; rank++) {
        struct device device = {.is_gpu = true, .backend = backend, .uuid = {(unsigned char)gpus[rank]}};
        snprintf(device.bus_id, sizeof device.bus_id, "0000:%02X:00.0", 0x10 * (gpus[rank] - '0' + 1));
        gpu_probe(&device, sandbox_dir(), &probes[rank]);
        pointers[rank] = &probes[rank];
    }
    links_init(&links, ranks, pointers);
    links_classify(&links);
    return links.kind;
}

static const char *row(uint32_t rank)
{
    static char text[256];
    links_describe(&links, rank, text, sizeof text);
    return text;
}

/* How many steps of the ring are at least that long. It must visit each rank once. */
static int ring_steps(enum gpu_distance distance)
{
    uint64_t seen = 0;
    int count = 0;

    for (uint32_t step = 0; step < links.ranks; step++) {
        seen |= 1ull << links.ring[step];
        count += links.distances[links.ring[step]][links.ring[(step + 1) % links.ranks]] >= distance;
    }
    cr_assert_eq((uint32_t)__builtin_popcountll(seen), links.ranks);
    return count;
}

static void nvlinks_set(const char *text)
{
    cr_assert(dlopen(build_path("tests/mock/libnvidia-ml.so.1").text, RTLD_NOW), "%s", dlerror());
    setenv("MOCK_NVLINKS", text, 1);
}

/* Socket 0 has a switch with GPUs 0 and 1 and, behind a second one, GPU 2; and GPU 3 on another root complex.
 * Socket 1 has two switches with two GPUs each. */
static void pcie_box_make(void)
{
    sysfs_add_pci("0000:00/0000:00:01.1/0000:01:00.0/0000:02:00.0/0000:10:00.0", 0);
    sysfs_add_pci("0000:00/0000:00:01.1/0000:01:00.0/0000:02:01.0/0000:20:00.0", 0);
    sysfs_add_pci("0000:00/0000:00:01.1/0000:01:00.0/0000:02:02.0/0000:21:00.0/0000:22:00.0/0000:30:00.0", 0);
    sysfs_add_pci("0000:3a/0000:3a:01.1/0000:40:00.0", 0);
    sysfs_add_pci("0000:4a/0000:4a:01.1/0000:4b:00.0/0000:4c:00.0/0000:50:00.0", 1);
    sysfs_add_pci("0000:4a/0000:4a:01.1/0000:4b:00.0/0000:4c:01.0/0000:60:00.0", 1);
    sysfs_add_pci("0000:4a/0000:4a:03.1/0000:6b:00.0/0000:6c:00.0/0000:70:00.0", 1);
    sysfs_add_pci("0000:4a/0000:4a:03.1/0000:6b:00.0/0000:6c:01.0/0000:80:00.0", 1);
}

#define KFD_NODES "devices/virtual/kfd/kfd/topology/nodes"

/* Node 0 is the CPU. `weights` has one for each GPU, or 0 where there is no xGMI link. */
static void kfd_gpu_add(int gpu, const int *weights, int gpus)
{
    char folder[128], name[64];

    sysfs_write(KFD_NODES "/0", "properties", "cpu_cores_count 96\nsimd_count 0\nlocation_id 0\ndomain 0\n");
    snprintf(folder, sizeof folder, KFD_NODES "/%d", gpu + 1);
    sysfs_write(folder, "properties", "cpu_cores_count 0\nsimd_count 1216\nlocation_id %d\ndomain 0\n",
                0x10 * (gpu + 1) << 8);
    sysfs_write(folder, "io_links/0/properties", "type 2\nnode_from %d\nnode_to 0\nweight 20\n", gpu + 1);
    for (int peer = 0, link = 1; peer < gpus; peer++) {
        if (!weights[peer])
            continue;
        snprintf(name, sizeof name, "io_links/%d/properties", link++);
        sysfs_write(folder, name, "type 11\nnode_from %d\nnode_to %d\nweight %d\n", gpu + 1, peer + 1,
                    weights[peer]);
    }
}

Test(links, ranks_without_a_gpu_or_on_one_share_memory)
{
    links_init(&links, 3, NULL);
    links_classify(&links);
    cr_expect_eq(links.kind, LINK_MEMORY);
    cr_expect_arr_eq(links.ring, ((uint8_t[]){0, 1, 2}), 3);
    cr_expect_eq(discover("hip", "22"), LINK_MEMORY);
    cr_expect_eq(discover("hip", "2"), LINK_MEMORY);
}

Test(links, pcie_distances_come_from_sysfs)
{
    pcie_box_make();
    cr_expect_eq(discover("hip", "01234567"), LINK_PCIE);
    cr_expect_str_eq(row(0), "LOC PIX PXB PHB SYS SYS SYS SYS");
    cr_expect_str_eq(row(5), "SYS SYS SYS SYS PIX LOC PHB PHB");
    cr_expect_arr_eq(links.ring, ((uint8_t[]){0, 1, 2, 3, 4, 5, 6, 7}), 8);

    for (uint32_t peer = 1; peer <= 4; peer++)
        for (enum p2p_level level = P2P_LEVEL_LOC; level <= P2P_LEVEL_SYS; level++)
            cr_expect_eq(links_within_level(&links, 0, peer, level), level >= P2P_LEVEL_NVL + peer);
}

Test(links, a_ring_crosses_between_sockets_only_twice)
{
    pcie_box_make();
    discover("hip", "04162735");
    cr_expect_eq(ring_steps(GPU_OTHER_SOCKET), 2);
    cr_expect_eq(ring_steps(GPU_SAME_SOCKET), 4);

    char many[LIMIT_LOCAL_RANKS + 1] = "";
    for (int rank = 0; rank < LIMIT_LOCAL_RANKS; rank++)
        many[rank] = "04162735"[rank % 8];
    discover("hip", many);
    cr_expect_eq(ring_steps(GPU_OTHER_SOCKET), 2);
    cr_expect_eq(ring_steps(GPU_PCIE_SWITCH), 8);
}

Test(links, gpus_that_sysfs_lacks_count_as_far_apart)
{
    cr_expect_eq(discover("hip", "01"), LINK_PCIE);
    cr_expect_str_eq(row(0), "LOC SYS");
}

Test(links, nvswitch)
{
    pcie_box_make();
    nvlinks_set("ssss ssss xsss ssss");
    cr_expect_eq(discover("cuda", "3012"), LINK_SWITCH);
    cr_expect_arr_eq(links.ring, ((uint8_t[]){0, 1, 2, 3}), 4);
    cr_expect_eq(discover("cuda", "0011"), LINK_SWITCH);
    cr_expect_str_eq(row(1), "LOC LOC NVSwitch NVSwitch");
}

Test(links, nvlink_meshes_and_bridges)
{
    pcie_box_make();
    nvlinks_set("112233 002233 001133 001122");
    cr_expect_eq(discover("cuda", "0123"), LINK_MESH);

    nvlinks_set("22 33 00 11");
    cr_expect_eq(discover("cuda", "02"), LINK_MESH);
    cr_expect_eq(discover("cuda", "0123"), LINK_PCIE);
    cr_expect_str_eq(row(0), "LOC PIX direct PHB");
    cr_expect_eq(ring_steps(GPU_PCIE_SWITCH), 2);
}

Test(links, a_link_that_is_down_does_not_count)
{
    pcie_box_make();
    nvlinks_set(" xx");
    cr_expect_eq(discover("cuda", "01"), LINK_PCIE);
}

Test(links, a_failing_nvml_leaves_pcie)
{
    pcie_box_make();
    nvlinks_set("ss");
    cr_expect_eq(discover("cuda", "01"), LINK_PCIE, "it does not know the second GPU");
    unsetenv("MOCK_NVLINKS");
    cr_expect_eq(discover("cuda", "01"), LINK_PCIE);
    cr_expect_str_eq(row(0), "LOC PIX");
}

/* Two meshes of four, with a link from each GPU to one in the other. */
Test(links, a_ring_stays_on_the_nvlinks_of_a_cube_mesh)
{
    char gpus[] = "01234567";
    struct random random = random_open(1);

    nvlinks_set("1234 0235 0136 0127 5670 4671 4572 4563");
    for (int round = 0; round < 50; round++) {
        cr_assert_eq(discover("cuda", gpus), LINK_PCIE);
        cr_assert_eq(ring_steps(GPU_PCIE_SWITCH), 0, "with the GPUs %s", gpus);
        size_t other = random_below(&random, 8);
        char swapped = gpus[round % 8];
        gpus[round % 8] = gpus[other];
        gpus[other] = swapped;
    }
}

Test(links, xgmi_meshes)
{
    static const int weights[4][4] = {{0, 15, 15, 15}, {15, 0, 15, 41}, {15, 15, 0, 13}, {15, 41, 13, 0}};

    for (int gpu = 0; gpu < 4; gpu++)
        kfd_gpu_add(gpu, weights[gpu], 4);
    cr_expect_eq(discover("hip", "0123"), LINK_MESH);

    /* In a container, a GPU that it may not use reads as nothing. */
    sysfs_write(KFD_NODES "/2", "properties", "%s", "");
    cr_expect_eq(discover("hip", "023"), LINK_MESH);
}

Test(links, xgmi_through_other_gpus_is_no_mesh)
{
    static const int weights[4][4] = {{0, 30, 15, 15}, {30, 0, 15, 15}, {15, 15, 0, 30}, {15, 15, 30, 0}};

    for (int gpu = 0; gpu < 4; gpu++)
        kfd_gpu_add(gpu, weights[gpu], 4);
    cr_expect_eq(discover("hip", "0123"), LINK_PCIE);
    cr_expect_str_eq(row(0), "LOC indirect direct direct");
    cr_expect_eq(ring_steps(GPU_INDIRECT_LINK), 0);
}

Test(links, a_ring_avoids_a_pair_without_peer_access)
{
    nvlinks_set("s s s s");
    discover("cuda", "0123");
    links_deny_peer_access(&links, 1, 0);
    links_classify(&links);
    cr_expect_eq(links.kind, LINK_HOST);
    cr_expect_eq(ring_steps(GPU_NO_PEER_ACCESS), 0);
    cr_expect_eq(links_without_peer_access(&links, 0), 2);
    cr_expect_eq(links_without_peer_access(&links, 2), 0);
}
