/* The selection table: its defaults on each kind of node, and what overrides them. */
#include "libclient/algo/planner.h"
#include "libclient/runtime/error.h"
#include "tests/support/check.h"

#include <criterion/criterion.h>
#include <stdio.h>
#include <string.h>

TestSuite(select, .timeout = 60);

#define K 1024ull
#define M (1024 * K)

static struct planner planner;
static struct selection_notes notes;

/* `rows` are the lines of a tuning file, or NULL. */
static ncclResult_t resolve(struct selection_key key, const char *rows, struct selection_overrides overrides)
{
    static char text[1 << 16];
    struct tuning_file file = {0};

    snprintf(text, sizeof text, "ferry-tuning 1\n%s", rows ? rows : "");
    CHECKF(tuning_file_parse("file", text, &file) == ncclSuccess, "%s", error_text());
    overrides.file = rows ? &file : NULL;
    struct tuning tuning = strcmp(key.arch, "cpu") ? tuning_for_gpu(key.arch) : tuning_cpu;
    planner_init(&planner, &tuning, key.ranks, 0);
    ncclResult_t result = selection_resolve(&key, &overrides, &planner.selection, &notes);
    tuning_file_clear(&file);
    return result;
}

static void override(const char *rows, const char *algorithm_list, const char *protocol_list)
{
    CHECK_EQ(resolve((struct selection_key){"sm_90", LINK_SWITCH, 8}, rows,
                     (struct selection_overrides){.algorithms = algorithm_list, .protocols = protocol_list}),
             ncclSuccess);
}

static struct plan plan_of(struct work *work, uint32_t kind, ncclDataType_t type, uint64_t block_bytes)
{
    *work = (struct work){.signature = {.count = block_bytes / (type == ncclFloat32 ? 4 : 2),
                                        .kind = (uint8_t)kind,
                                        .type = (uint8_t)type}};
    return planner_cut(&planner, work, planner.tuning.channels);
}

static const char *choice_for(uint32_t kind, ncclDataType_t type, uint64_t block_bytes)
{
    static char text[64];
    struct work work;
    struct plan plan = plan_of(&work, kind, type, block_bytes);

    snprintf(text, sizeof text, "%s %s", plan.algorithm->name, plan.ll ? "LL" : "Simple");
    return text;
}

Test(select, only_collectives_that_reduce_nothing_take_the_copy_protocol)
{
    override("* * * * 1M-inf * copy *\n", NULL, NULL);
    CHECK(select_choice(&planner, &(struct signature){M, .kind = OPERATION_BROADCAST}).copies);
    CHECK(!select_choice(&planner, &(struct signature){K, .kind = OPERATION_BROADCAST}).copies);
    CHECK(!select_choice(&planner, &(struct signature){M, .kind = OPERATION_ALL_REDUCE}).copies);
    CHECK_EQ(resolve((struct selection_key){"sm_90", LINK_SWITCH, 8}, "* * * reduce * * Copy *\n",
                     (struct selection_overrides){0}),
             ncclInvalidArgument);
    CHECK_CONTAINS(error_text(), "file:2: the copy engines cannot reduce");
}

#define expect_choice(kind, block_bytes, text)                                                               \
    cr_expect_str_eq(choice_for(OPERATION_##kind, ncclFloat32, block_bytes), text)

static uint32_t channels_of(uint32_t kind, uint64_t block_bytes)
{
    struct work work;
    plan_of(&work, kind, ncclFloat32, block_bytes);
    return work.channels;
}

static void expect_no_notes(void)
{
    cr_expect(!*notes.algorithms && !*notes.protocols && !*notes.order, "%s%s%s", notes.algorithms,
              notes.protocols, notes.order);
}

/* Doubling a call doubles a channel's traffic once all channels are in use. Twice that is a cliff. */
static void defaults_check(uint32_t kind)
{
    const struct selection_key *key = &planner.selection.key;
    double before = 0;

    for (uint64_t bytes = 4 * K; bytes <= 256 * M; bytes *= 2) {
        struct work work;
        struct plan plan = plan_of(&work, kind, ncclFloat32, bytes);
        double traffic = plan.algorithm->cost(&plan.team).moved * (double)work.span * (plan.ll ? 2 : 1);
        CHECK_EQ(plan.algorithm->kind, kind);
        CHECK(!plan.algorithm->reorders && !plan.algorithm->supports);
        cr_expect(!before || traffic < 4 * before,
                  "%s, %s, %u ranks: kind %u, %lu bytes, %s: %.0f after %.0f", key->arch,
                  link_kind_names[key->links], key->ranks, kind, bytes, plan.algorithm->name, traffic,
                  before);
        before = traffic;
    }
}

Test(select, defaults_keep_the_order_of_sums_and_have_no_cliff)
{
    static const uint32_t rank_counts[] = {2, 3, 4, 5, 7, 8, 9, 16, 64};
    struct selection_key keys[1 + 2 * LINK_KINDS] = {{"cpu", LINK_MEMORY, 0}};

    for (enum link_kind links = 0; links < LINK_KINDS; links++) {
        keys[1 + links] = (struct selection_key){"sm_90", links, 0};
        keys[1 + LINK_KINDS + links] = (struct selection_key){"gfx942", links, 0};
    }
    for (struct selection_key *key = keys; key < keys + sizeof keys / sizeof *keys; key++) {
        for (size_t index = 0; index < sizeof rank_counts / sizeof *rank_counts; index++) {
            key->ranks = rank_counts[index];
            CHECK_EQ(resolve(*key, NULL, (struct selection_overrides){0}), ncclSuccess);
            expect_no_notes();
            for (uint32_t kind = 0; kind < OPERATION_KIND_COUNT; kind++)
                if (collective_is_tunable(kind))
                    defaults_check(kind);
        }
    }
    CHECK_EQ(selection_check_file(
                 &(struct tuning_file){"defaults", (struct tuning_row *)default_rows, default_row_count}),
             ncclSuccess);
}

Test(select, defaults_depend_on_the_links)
{
    override(NULL, NULL, NULL);
    expect_choice(ALL_REDUCE, 64 * K, "oneshot LL");
    expect_choice(ALL_REDUCE, 64 * K + 4, "twoshot LL");
    expect_choice(ALL_REDUCE, 512 * K, "twoshot LL");
    expect_choice(ALL_REDUCE, 1 * M, "twoshot Simple");
    expect_choice(ALL_GATHER, 1 * M, "oneshot Simple");
    CHECK_EQ(channels_of(OPERATION_ALL_REDUCE, 64 * M), 32);

    resolve((struct selection_key){"gfx942", LINK_MESH, 8}, NULL, (struct selection_overrides){0});
    expect_choice(ALL_REDUCE, 512 * K, "twoshot LL");
    CHECK_EQ(channels_of(OPERATION_ALL_REDUCE, 64 * M), 64);

    resolve((struct selection_key){"sm_89", LINK_PCIE, 8}, NULL, (struct selection_overrides){0});
    expect_choice(ALL_REDUCE, 1 * M, "push Simple");
    expect_choice(ALL_GATHER, 8 * K, "oneshot LL");
    expect_choice(ALL_GATHER, 1 * M, "ring Simple");
    resolve((struct selection_key){"sm_89", LINK_HOST, 8}, NULL, (struct selection_overrides){0});
    expect_choice(ALL_REDUCE, 1 * M, "twoshot Simple");
}

Test(select, the_first_row_that_names_a_field_sets_it)
{
    override("gfx* * * allreduce * ring * *\n"
             "* pcie * allreduce * ring * *\n"
             "* * 2-7 allreduce * ring * *\n"
             "sm_9? switch 8 allreduce 1K-2K twoshot Simple *\n"
             "* * * allreduce 2K-8M * * 3\n"
             "* * * * 4M-inf push * 5\n",
             NULL, NULL);
    expect_no_notes();
    expect_choice(ALL_REDUCE, 1 * K - 4, "oneshot LL");
    expect_choice(ALL_REDUCE, 1 * K, "twoshot Simple");
    expect_choice(ALL_REDUCE, 2 * K, "twoshot Simple");
    expect_choice(ALL_REDUCE, 2 * K + 4, "oneshot LL");
    expect_choice(ALL_REDUCE, 4 * M, "push Simple");
    CHECK_EQ(channels_of(OPERATION_ALL_REDUCE, 8 * M), 3);
    CHECK_EQ(channels_of(OPERATION_ALL_REDUCE, 9 * M), 5);

    /* A size is that of the larger buffer, and a collective without the algorithm keeps its own. */
    expect_choice(ALL_GATHER, 512 * K - 4, "oneshot Simple");
    expect_choice(ALL_GATHER, 512 * K, "push Simple");
    expect_choice(BROADCAST, 4 * M, "twoshot Simple");
}

Test(select, no_override_narrows_a_sum_or_makes_a_small_reduce_wait)
{
    override("* * * reduce * twoshot * *\n* * * allreduce 1M-inf ring * *\n", NULL, NULL);
    CHECK_CONTAINS(notes.order,
                   "file:3 selects the ring algorithm for AllReduce, which does not add in rank order");
    expect_choice(ALL_REDUCE, 4 * M, "ring Simple");
    cr_expect_str_eq(choice_for(OPERATION_ALL_REDUCE, ncclBfloat16, 4 * M), "twoshot Simple");
    expect_choice(REDUCE, 1 * M, "oneshot Simple");
    expect_choice(REDUCE, 2 * M, "twoshot Simple");
}

Test(select, too_many_ranges_are_refused)
{
    char rows[SELECTION_MAX_RANGES * 48];
    size_t used = 0;

    for (int row = 0; row < SELECTION_MAX_RANGES; row++)
        used += (size_t)snprintf(rows + used, sizeof rows - used, "* * * gather 0-%dK * * %d\n", row + 1,
                                 row + 1);
    CHECK_EQ(resolve((struct selection_key){"cpu", LINK_MEMORY, 2}, rows, (struct selection_overrides){0}),
             ncclInvalidArgument);
    CHECK_CONTAINS(error_text(), "more than 256 ranges");
}

Test(select, nccl_algo_takes_lists_exclusions_and_collectives)
{
    override(NULL, "allgather:Ring", NULL);
    expect_no_notes();
    expect_choice(ALL_GATHER, 16, "ring Simple");
    expect_choice(ALL_REDUCE, 16, "oneshot LL");

    override("* * * allgather * push * *\n", "^NVLS, push; AllReduce : ^twoshot;", NULL);
    expect_no_notes();
    expect_choice(ALL_GATHER, 1 * M, "oneshot Simple");
    expect_choice(ALL_REDUCE, 16, "oneshot LL");
    expect_choice(ALL_REDUCE, 64 * M, "push Simple");

    override(NULL, "RING", NULL);
    expect_choice(ALL_REDUCE, 16, "ring Simple");
    cr_expect_str_eq(choice_for(OPERATION_ALL_REDUCE, ncclFloat16, 16), "oneshot LL");
    expect_choice(BROADCAST, 16, "oneshot LL");
    CHECK_CONTAINS(notes.order, "NCCL_ALGO selects the ring algorithm for AllReduce");
    CHECK_CONTAINS(notes.algorithms,
                   "NCCL_ALGO=RING asks for what Ferry lacks for Reduce, ReduceScatter, Broadcast, so");
}

Test(select, what_ferry_lacks_or_cannot_read_leaves_the_defaults)
{
    static const char *const cases[][3] = {
        {"Tree", NULL, "Ferry lacks for AllReduce, Reduce"},
        {"ring,collnetdirect;allreduce:tree,collnetdirect;broadcast:ring", NULL, "Ferry lacks for AllReduce"},
        {"gather:ring", NULL, "Ferry lacks for Gather, so"},
        {"allreduce:ring;rung", NULL, "is ignored: \"rung\" is none of oneshot, twoshot, push, ring, Tree"},
        {"allreduce:ring;tree", NULL, "is ignored: each list but the first needs a collective"},
        {"sendrecv:ring", NULL, "is ignored: \"sendrecv\" is not a collective"},
        {"allreduce:", NULL, "is ignored: it has an empty list"},
        {NULL, "LL128", "NCCL_PROTO=LL128 allows neither LL nor Simple for AllReduce"},
        {NULL, "fast", "NCCL_PROTO=fast is ignored"},
        {"^NVLS,NVLSTree", "^LL128", ""},
    };

    override(NULL, NULL, NULL);
    uint64_t usual = selection_hash(&planner.selection);
    for (size_t index = 0; index < sizeof cases / sizeof *cases; index++) {
        override(NULL, cases[index][0], cases[index][1]);
        CHECK_EQ(selection_hash(&planner.selection), usual);
        CHECK_CONTAINS(cases[index][0] ? notes.algorithms : notes.protocols, cases[index][2]);
    }
    expect_no_notes();
    cr_expect(!notes.demands_choice);
}

Test(select, nccl_proto_outranks_the_ll_limit_and_that_the_rows)
{
    override(NULL, NULL, "LL,Simple;allreduce:^LL");
    expect_no_notes();
    expect_choice(ALL_REDUCE, 16, "oneshot Simple");
    expect_choice(ALL_GATHER, 16, "oneshot LL");

    override("* * * * * * Simple *\n", NULL, "LL");
    expect_choice(ALL_REDUCE, 16, "oneshot LL");
    expect_choice(ALL_REDUCE, 64 * M, "twoshot Simple");
    CHECK_CONTAINS(notes.protocols, "larger ones use Simple");

    resolve((struct selection_key){"sm_90", LINK_SWITCH, 8}, "* * * * * * LL *\n",
            (struct selection_overrides){.protocols = "allgather:LL", .has_ll_limit = true});
    planner.tuning.ll_message_bytes = 0;
    expect_choice(ALL_REDUCE, 16, "oneshot Simple");
    expect_choice(ALL_GATHER, 16, "oneshot LL");
}
