/* The choice of a NIC, its address and its provider, on tables and sysfs trees that the tests make up. */
#include <arpa/inet.h>
#include <criterion/criterion.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "daemon/net/verbs/select.h"
#include "tests/support/check.h"
#include "tests/support/sandbox.h"
#include "tests/support/sysfs.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))

TestSuite(choice, .timeout = 30);

Test(choice, the_filter_has_nccls_syntax)
{
    static const struct {
        const char *filter, *device;
        unsigned port;
        bool admitted;
    } cases[] = {
        {NULL, "mlx5_0", 1, true},
        {"mlx5", "mlx5_0", 1, true},
        {"mlx5", "ionic_0", 1, false},
        {"mlx5_1", "mlx5_10", 1, true},
        {"mlx5_10", "mlx5_1", 1, false},
        {"=mlx5_1", "mlx5_10", 1, false},
        {"=mlx5_0,mlx5_1", "mlx5_1", 2, true},
        {"=mlx5_0,mlx5_1", "mlx5_11", 1, false},
        {"mlx5_0:1,mlx5_1:2", "mlx5_1", 2, true},
        {"mlx5_0:1,mlx5_1:2", "mlx5_1", 1, false},
        {"mlx5_0:,ionic", "mlx5_0", 2, true},
        {"mlx5_0:1:3:0", "mlx5_0", 1, true},
        {"mlx5_0:-1", "mlx5_0", 2, true},
        {"mlx5_0::3", "mlx5_0", 2, true},
        {"^mlx5_1", "mlx5_10", 1, false},
        {"^mlx5_1", "mlx5_2", 1, true},
        {"^=mlx5_1,mlx5_4", "mlx5_10", 1, true},
        {"^=mlx5_1,mlx5_4", "mlx5_4", 1, false},
        {"^mlx5_1:2", "mlx5_1", 1, true},
        {",,ionic,", "ionic_3", 1, true},
        {",,ionic,:1", "mlx5_0", 1, false},
        {",", "mlx5_0", 1, true},
        {"^", "mlx5_0", 1, true},
    };
    for (size_t i = 0; i < COUNT(cases); i++)
        cr_expect_eq(hca_filter_admits(cases[i].filter, cases[i].device, cases[i].port), cases[i].admitted,
                     "%s on %s:%u", cases[i].filter, cases[i].device, cases[i].port);
}

static struct ibv_gid_entry entry_make(unsigned port, unsigned index, enum ibv_gid_type type,
                                       const char *address)
{
    struct ibv_gid_entry entry = {.port_num = port, .gid_index = index, .gid_type = type};
    CHECK_EQ(inet_pton(AF_INET6, address, entry.gid.raw), 1);
    return entry;
}

static int index_choose(const struct ibv_gid_entry *table, size_t count, unsigned port, int wanted)
{
    const struct ibv_gid_entry *entry =
        gid_choose(table, count, port, &(struct gid_preference){.index = wanted});
    return entry ? (int)entry->gid_index : -1;
}

Test(choice, the_gid_follows_the_family_range_and_version)
{
    struct ibv_gid_entry table[] = {
        entry_make(1, 0, IBV_GID_TYPE_ROCE_V2, "fe80::1"),
        entry_make(1, 1, IBV_GID_TYPE_ROCE_V1, "::ffff:192.0.2.1"),
        entry_make(1, 2, IBV_GID_TYPE_ROCE_V2, "::ffff:192.0.2.1"),
        entry_make(1, 3, IBV_GID_TYPE_ROCE_V2, "::ffff:192.0.2.129"),
        entry_make(1, 4, IBV_GID_TYPE_ROCE_V2, "2001:db8::1"),
        entry_make(1, 5, IBV_GID_TYPE_ROCE_V2, "fd02::1"),
    };
    static const struct {
        const char *range;
        bool ipv6, roce_v1;
        unsigned index;
    } cases[] = {
        {"::/0", true, false, 4},
        {"fd02::/16", true, false, 5},
        {"::/0", false, true, 1},
        {"192.0.2.128/25", false, false, 3},
        {"192.0.2.129/32", false, false, 3},
        {"10.0.0.0/8", false, false, 2},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        struct gid_preference wanted = {.index = -1, .ipv6 = cases[i].ipv6, .roce_v1 = cases[i].roce_v1};
        CHECK(subnet_parse(cases[i].range, &wanted.range));
        cr_expect_eq(gid_choose(table, COUNT(table), 1, &wanted)->gid_index, cases[i].index, "case %zu", i);
    }
}

Test(choice, the_gid_is_the_most_routable_unless_one_is_named)
{
    struct ibv_gid_entry table[] = {
        entry_make(1, 0, IBV_GID_TYPE_ROCE_V1, "fe80::1"),
        entry_make(1, 1, IBV_GID_TYPE_ROCE_V2, "fe80::1"),
        entry_make(1, 2, IBV_GID_TYPE_ROCE_V2, "::ffff:169.254.0.1"),
        entry_make(1, 3, IBV_GID_TYPE_ROCE_V2, "2001:db8::1"),
        entry_make(1, 6, IBV_GID_TYPE_ROCE_V1, "::ffff:192.0.2.1"),
        entry_make(1, 7, IBV_GID_TYPE_ROCE_V2, "::ffff:192.0.2.1"),
        entry_make(1, 9, IBV_GID_TYPE_ROCE_V2, "::ffff:192.0.2.2"),
        entry_make(2, 0, IBV_GID_TYPE_IB, "fe80::2"),
        entry_make(2, 1, IBV_GID_TYPE_IB, "fec0::2"),
    };
    static const int best_of_first[] = {-1, 0, 1, 1, 3, 3, 7, 7};
    for (size_t count = 0; count < COUNT(best_of_first); count++)
        CHECK_EQ(index_choose(table, count, 1, -1), best_of_first[count]);
    CHECK_EQ(index_choose(table, COUNT(table), 2, -1), 0);
    CHECK_EQ(index_choose(table, COUNT(table), 1, 6), 6);
    CHECK_EQ(index_choose(table, COUNT(table), 1, 4), -1);
    CHECK_EQ(index_choose(table, COUNT(table), 2, 1), 1);
    CHECK_EQ(index_choose(table, COUNT(table), 2, 3), 0);
}

/* A made-up sysfs. */

/* A function without a NIC's name is a GPU. */
static void function_add(const char *place, int socket, const char *nic)
{
    char folder[256], link[256];
    snprintf(folder, sizeof folder, "devices/pci%s", place);
    sysfs_add_pci(place, socket);
    sysfs_write(folder, "vendor", "%#x\n", nic ? 0x1dd8 : 0x1002);
    sysfs_write(folder, "device", "%#x\n", nic ? 0x1002 : 0x74a1);
    if (nic) {
        snprintf(link, sizeof link, "class/infiniband/%s/device", nic);
        sysfs_link(link, folder);
    }
}

static void server_make(void)
{
    /* A switch with two GPUs and two NICs. */
    function_add("0000:00/0000:00:01.1/0000:01:00.0/0000:02:00.0/0000:0a:00.0", 0, NULL);
    function_add("0000:00/0000:00:01.1/0000:01:00.0/0000:02:01.0/0000:0b:00.0", 0, NULL);
    function_add("0000:00/0000:00:01.1/0000:01:00.0/0000:02:02.0/0000:0c:00.0", 0, "switch_a");
    function_add("0000:00/0000:00:01.1/0000:01:00.0/0000:02:03.0/0000:0d:00.0", 0, "switch_b");
    function_add("0000:00/0000:00:03.1/0000:10:00.0", 0, "same_root");
    function_add("0000:20/0000:20:01.1/0000:21:00.0", 0, "same_socket");
    function_add("0000:80/0000:80:01.1/0000:81:00.0", 1, "other_socket");
    function_add("0000:c0/0000:c0:01.1/0000:c1:00.0", 1, NULL);
}

static const char *nic_choose(const struct candidate *candidates, size_t count, const char *bus_id,
                              uint32_t rank)
{
    return candidates[candidate_choose(sandbox_dir(), candidates, count, bus_id, rank, 0, false)].device;
}

static const struct candidate by_distance[] = {
    {"virtual", 400000, true},   {"other_socket", 400000, true}, {"same_socket", 400000, true},
    {"same_root", 400000, true}, {"switch_a", 400000, true},     {"switch_b", 400000, true},
};

Test(choice, a_rank_takes_the_nic_nearest_its_gpu, .init = server_make)
{
    for (size_t count = 1; count <= 5; count++)
        cr_expect_str_eq(nic_choose(by_distance, count, "0000:0A:00.0", 3), by_distance[count - 1].device);
    cr_expect_str_eq(nic_choose(by_distance, COUNT(by_distance), "00000000:C1:00.0", 0), "other_socket");
}

Test(choice, gpus_of_one_switch_take_a_nic_each_whatever_their_ranks, .init = server_make)
{
    for (uint32_t rank = 0; rank < 2; rank++) {
        cr_expect_str_eq(nic_choose(by_distance, COUNT(by_distance), "0000:0a:00.0", rank), "switch_a");
        cr_expect_str_eq(nic_choose(by_distance, COUNT(by_distance), "0000:0b:00.0", rank), "switch_b");
    }
}

Test(choice, a_shift_goes_round_the_equally_near_nics_only, .init = server_make)
{
    for (uint32_t shift = 0; shift < 4; shift++)
        CHECK_EQ(
            candidate_choose(sandbox_dir(), by_distance, COUNT(by_distance), "0000:0b:00.0", 0, shift, false),
            5 - shift % 2);
}

Test(choice, ranks_without_a_known_gpu_take_the_fastest_nics_in_turn, .init = server_make)
{
    static const struct candidate nics[] = {
        {"switch_a", 25000, true}, {"same_root", 400000, true}, {"other_socket", 400000, true}};
    static const char *const ids[] = {"", "0000:ff:00.0", "0000:0a:00.0/../0000:0b:00.0", "0000:0a"};
    for (size_t i = 0; i < COUNT(ids); i++)
        for (uint32_t rank = 0; rank < 4; rank++)
            cr_expect_str_eq(nic_choose(nics, COUNT(nics), ids[i], rank), nics[1 + rank % 2].device);
}

Test(choice, all_ranks_keep_to_the_link_layer_of_the_fastest_nic, .init = server_make)
{
    static const struct candidate nics[] = {{"switch_a", 25000, true}, {"other_socket", 400000, false}};
    cr_expect_str_eq(nic_choose(nics, COUNT(nics), "0000:0a:00.0", 0), "other_socket");
}

Test(choice, the_path_to_a_gpu_has_nccls_levels, .init = server_make)
{
    function_add("0000:00/0000:00:01.1/0000:01:00.0/0000:02:04.0/0000:0e:00.0/0000:0f:00.0/0000:11:00.0", 0,
                 "second_switch");
    function_add("0000:00/0000:00:1f.0", 0, "root_bus");
    static const struct {
        const char *device;
        enum path_level path;
    } cases[] = {{"switch_a", PATH_LEVEL_PIX},     {"second_switch", PATH_LEVEL_PXB},
                 {"same_root", PATH_LEVEL_PHB},    {"same_socket", PATH_LEVEL_PHB},
                 {"other_socket", PATH_LEVEL_ANY}, {"root_bus", PATH_LEVEL_NONE},
                 {"virtual", PATH_LEVEL_NONE}};
    for (size_t i = 0; i < COUNT(cases); i++)
        cr_expect_eq(device_gpu_path(sandbox_dir(), cases[i].device, "0000:0A:00.0"), cases[i].path, "%s",
                     cases[i].device);
    CHECK_EQ(device_gpu_path(sandbox_dir(), "switch_a", ""), PATH_LEVEL_NONE);
}

Test(choice, the_provider_follows_the_driver_or_else_the_name)
{
    sysfs_write("bus/pci/drivers/ionic", "bind", "\n");
    sysfs_write("bus/pci/drivers/mlx5_core", "bind", "\n");
    sysfs_link("class/infiniband/rocep9s0/device/driver", "bus/pci/drivers/ionic");
    sysfs_link("class/infiniband/ibp12s0/device/driver", "bus/pci/drivers/mlx5_core");
    static const char *const cases[][2] = {{"rocep9s0", "ionic"}, {"ionic_3", "ionic"},
                                           {"ibp12s0", "mlx5"},   {"bnxt_re1", "bnxt_re"},
                                           {"rxe0", "rxe"},       {"hns_0", "generic"}};
    for (size_t i = 0; i < COUNT(cases); i++)
        cr_expect_str_eq(provider_find(sandbox_dir(), cases[i][0])->name, cases[i][1]);
}

Test(choice, a_links_speed_is_its_lanes_times_their_rate)
{
    CHECK_EQ(link_megabits(32, 2), 100000);
    CHECK_EQ(link_megabits(64, 16), 100000);
    CHECK_EQ(link_megabits(128, 2), 400000);
    CHECK_EQ(link_megabits(0, 2), 0);
    CHECK_EQ(link_megabits(128, 32), 0);
}
