/* Which NICs may access a GPU's memory, through which link, and with or without a flush. */
#include <criterion/criterion.h>
#include <stdlib.h>

#include "libclient/reg/gpu_direct.h"
#include "tests/support/check.h"

TestSuite(gpu_direct, .timeout = 30);

static const struct device older = {.is_gpu = true}, hopper = {.is_gpu = true, .orders_rdma = true},
                           grace_hopper = {.is_gpu = true, .orders_rdma = true, .has_c2c = true};

static void setting_put(const char *name, const char *value)
{
    CHECK(!setenv(name, value, 1));
    settings_reload();
}

Test(gpu_direct, ends_at_the_level)
{
    static const enum path_level paths[] = {PATH_LEVEL_NONE, PATH_LEVEL_PIX, PATH_LEVEL_PXB, PATH_LEVEL_PHB,
                                            PATH_LEVEL_ANY};
    static const struct {
        const char *level;
        const struct device *device;
        size_t allowed; /* how many of the paths */
    } cases[] = {
        {"", &older, 3},    {"", &grace_hopper, 4}, {"LOC", &older, 0},        {"0", &older, 0},
        {"PIX", &older, 2}, {"2", &older, 3},       {"PXB", &grace_hopper, 3}, {"PHB", &older, 4},
        {"3", &older, 4},   {"SYS", &older, 5},     {"5", &older, 5},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        setting_put("NCCL_NET_GDR_LEVEL", cases[i].level);
        for (size_t at = 0; at < sizeof paths / sizeof *paths; at++)
            cr_expect_eq(gpu_direct_choose(cases[i].device, paths[at]).allowed, at < cases[i].allowed,
                         "case %zu, path %zu", i, at);
    }
}

Test(gpu_direct, is_flushed_before_hopper_and_beside_a_c2c_link)
{
    CHECK(!gpu_direct_choose(&older, PATH_LEVEL_PIX).ordered);
    CHECK(gpu_direct_choose(&hopper, PATH_LEVEL_PIX).ordered);
    CHECK(gpu_direct_choose(&grace_hopper, PATH_LEVEL_PHB).ordered);
    CHECK(!gpu_direct_choose(&grace_hopper, PATH_LEVEL_PXB).ordered);
    CHECK(!gpu_direct_choose(&grace_hopper, PATH_LEVEL_NONE).ordered);
    setting_put("NCCL_NET_FORCE_FLUSH", "1");
    CHECK(!gpu_direct_choose(&hopper, PATH_LEVEL_PIX).ordered);
}

Test(gpu_direct, leaves_the_c2c_link_to_the_cpus_own_nics)
{
    CHECK(gpu_direct_choose(&grace_hopper, PATH_LEVEL_PIX).over_pcie);
    CHECK(!gpu_direct_choose(&grace_hopper, PATH_LEVEL_PHB).over_pcie);
    CHECK(!gpu_direct_choose(&hopper, PATH_LEVEL_PIX).over_pcie);
}
