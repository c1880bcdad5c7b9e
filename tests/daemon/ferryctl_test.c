/* ferryctl's command line, tables and JSON. */
#include "tests/daemon/sharer.h"

#include "ipc/settings.h"
#include "ipc/version.h"

TestSuite(ctl, .timeout = TEST_SECONDS, .init = sandbox_open);

/* Checks the status, and stdout after a success or else stderr. */
static void outcome_check(struct command command, int status, const char *text)
{
    CHECKF(command.status == status, "status %d: %s", command.status, command.err);
    CHECK_CONTAINS(status ? command.err : command.out, text);
    command_free(&command);
}

static size_t rows_count(json_t *rows)
{
    size_t count = json_array_size(rows);
    CHECK(json_is_array(rows));
    json_decref(rows);
    return count;
}

static void member_check(const json_t *object, const char *key, const char *expected)
{
    char *text = json_dumps(json_object_get(object, key), JSON_ENCODE_ANY | JSON_COMPACT);
    CHECKF(text && !strcmp(text, expected), "\"%s\" is %s, not %s", key, text, expected);
    free(text);
}

Test(ctl, mistakes_are_named_and_no_daemon_is_started)
{
    outcome_check(ferryctl("--help"), 0, "buffers");
    outcome_check(ferryctl("--version"), 0, "ferryctl " FERRY_VERSION);
    outcome_check(ferryctl("--json"), 2, "no command");
    outcome_check(ferryctl("stats"), 2, "unknown command `stats`");
    outcome_check(ferryctl("status", "--jsno"), 2, "unknown option `--jsno`");
    outcome_check(ferryctl("status", "comms"), 2, "unexpected argument");
    outcome_check(ferryctl("status", "--pid", "1"), 2, "neither");
    outcome_check(ferryctl("buffers", "--pid"), 2, "needs a value");
    outcome_check(ferryctl("buffers", "--pid", "-1"), 2, "process id");
    outcome_check(ferryctl("buffers", "--comm", "12z"), 2, "not `12z`");
    outcome_check(ferryctl("status", "--socket", "x"), 1, ".sock file");
    outcome_check(ferryctl("status"), 1, "no daemon listens at");
    CHECK(access(sandbox_path("ferryd" PROTOCOL_SUFFIX ".lock").text, F_OK) != 0);
}

Test(ctl, an_idle_daemon_has_empty_listings)
{
    CHECK(process_alive(daemon_start(NULL)));
    outcome_check(ferryctl("status"), 0, "mode              private\n");
    outcome_check(ferryctl("comms"), 0, "No communicators.");
    outcome_check(ferryctl("buffers"), 0, "No registered buffers.");
    CHECK_EQ(rows_count(ferryctl_json("comms")) + rows_count(ferryctl_json("buffers")), 0);
}

static const json_t *row_named(const json_t *rows, const char *name)
{
    for (size_t i = 0; i < json_array_size(rows); i++)
        if (!strcmp(json_member_string(json_array_get(rows, i), "name"), name))
            return json_array_get(rows, i);
    return NULL;
}

Test(ctl, settings_come_from_the_table_and_a_bad_one_fails)
{
    setenv("NCCL_DEBUG", "INFO", 1);
    setenv("NCCL_MAX_CTAS", "12", 1);
    json_t *rows = ferryctl_json("settings");
    member_check(row_named(rows, "NCCL_MAX_CTAS"), "value", "\"12\"");
    member_check(row_named(rows, "NCCL_WIN_ENABLE"), "default", "\"1\"");
    CHECK_EQ(rows_count(rows), SETTING_COUNT);
    setenv("NCCL_MAX_CTAS", "many", 1);
    outcome_check(ferryctl("settings"), 0, "many");
    setenv("FERRY_PACKET_BYTES", "many", 1);
    outcome_check(ferryctl("settings"), 1, "FERRY_PACKET_BYTES=many");
}

Test(ctl, settings_hide_the_secret)
{
    setenv("FERRY_COMM_SECRET", "sesame", 1);
    json_t *rows = ferryctl_json("settings");
    member_check(row_named(rows, "FERRY_COMM_SECRET"), "value", "\"(hidden)\"");
    json_decref(rows);
}

static void comms_check(struct rank *rank, const struct member *member)
{
    json_t *comms = ferryctl_json("comms"), *comm = json_array_get(comms, 0),
           *ranks = json_object_get(comm, "ranks");
    const json_t *own = json_array_get(ranks, 0), *other = json_array_get(ranks, 1);
    CHECK(!strcmp(json_member_string(comm, "comm"), member_comm_id(member)));
    member_check(comm, "name", "\"trainer\"");
    CHECK_EQ(json_member_integer(own, "pid"), getpid());
    member_check(own, "device", "3");
    member_check(own, "enqueued", "9");
    member_check(own, "completed", "8");
    member_check(own, "replayed", "7");
    member_check(own, "zero_copy", "6");
    member_check(own, "waiting", "\"rank 1 in AllReduce of 512 float32\"");
    member_check(own, "error", "\"rank 1 aborted\"");
    CHECK_EQ(json_member_integer(other, "pid"), job_pid(rank->job, 1));
    member_check(other, "state", "\"aborted\"");
    member_check(other, "completed", "null");
    CHECK_EQ(rows_count(comms), 1);
    outcome_check(ferryctl("comms"), 0, "6  rank 1 in AllReduce of 512 float32  rank 1 aborted\n");
}

static void show_comms(struct rank *rank)
{
    ncclUniqueId id = id_share(rank);
    struct member *member = member_make();
    if (rank->index == 1) {
        CHECK_EVENTUALLY(status_number("ranks") == 1, SOON);
        outcome_check(ferryctl("comms"), 0, "2 ranks, forming  trainer\n");
        outcome_check(ferryctl("comms"), 0, "-  absent");
    }
    CHECK_OK(
        member_join(member, &id, rank->index, 2, &(struct member_info){"hip", 3, "0000:03:00.0", "trainer"}));
    if (rank->index == 0) {
        struct status_page *page = member_status(member);
        CHECK_EQ(departure_await(member, 1), FAILURE_ABORTED);
        page->enqueued = 9, page->completed = 8, page->replayed = 7, page->zero_copy = 6;
        page->waiting = (struct signature){.count = 512, .kind = OPERATION_ALL_REDUCE, .type = ncclFloat32};
        page->waiting_for = 1;
        page->error = FAILURE_WORD(FAILURE_ABORTED, 1);
        comms_check(rank, member);
        memset(page, 0xff, STATUS_PAGE_BYTES);
        outcome_check(ferryctl("comms"), 0, "unknown");
    }
    member_free(member, true);
}

Test(ctl, comms_shows_each_status_page)
{
    job_run(2, show_comms, NULL);
}

static void show_text(struct rank *rank)
{
    (void)rank;
    char name[400] = "a\x1b[2J\n\"\\\xff\xc2\x9b\xc3\xa9";
    memset(name + strlen(name), 0xe2, 300);
    struct member *member = join_alone(&(struct member_info){"\r", -1, NULL, name});
    outcome_check(ferryctl("comms"), 0, "a\\x1b[2J\\x0a\"\\\xef\xbf\xbd\\u009b\xc3\xa9\xef\xbf\xbd");
    outcome_check(ferryctl("comms"), 0, " \\x0d ");
    outcome_check(ferryctl("comms", "--json"), 0, "a\\u001B[2J\\n\\\"\\\\\\uFFFD\\u009B\\u00E9\\uFFFD");
    CHECK_EQ(rows_count(ferryctl_json("comms")), 1);
    member_free(member, false);
}

Test(ctl, a_client_s_text_stays_text)
{
    job_run(1, show_text, NULL);
}

static void buffers_check(struct rank *rank, const struct sharer *sharer)
{
    char pid[16];
    snprintf(pid, sizeof(pid), "%d", getpid());
    json_t *rows = ferryctl_json("buffers", "--pid", pid), *shared = json_array_get(rows, 0);
    CHECK_EQ(json_member_integer(shared, "pid"), getpid());
    CHECK(!strcmp(json_member_string(shared, "comm"), member_comm_id(sharer->member)));
    member_check(shared, "rank", "0");
    member_check(shared, "address", "\"0x2008\"");
    member_check(shared, "size", "12280");
    member_check(shared, "kind", "\"memfd\"");
    member_check(shared, "segments", "3");
    member_check(shared, "state", "\"ready\"");
    member_check(shared, "reason", "null");
    member_check(shared, "mapped_by", "[1,2]");
    member_check(shared, "uses", "41");
    member_check(json_array_get(rows, 1), "state", "\"staged\"");
    member_check(json_array_get(rows, 1), "reason", "\"rank 2: told to fail\"");
    member_check(json_array_get(rows, 1), "mapped_by", "[1]");
    member_check(json_array_get(rows, 1), "uses", "0");
    member_check(json_array_get(rows, 2), "reason", "\"it is private\"");
    CHECK_EQ(rows_count(rows), 3);

    snprintf(pid, sizeof(pid), "%d", job_pid(rank->job, 1));
    CHECK_EQ(rows_count(ferryctl_json("buffers", "--pid", pid)), 0);
    CHECK_EQ(rows_count(ferryctl_json("buffers", "--comm", member_comm_id(sharer->member))), 3);
    CHECK_EQ(rows_count(ferryctl_json("buffers", "--comm", "1")), 0);
    outcome_check(ferryctl("buffers"), 0, "ready   1-2          41  -\n");
}

static void show_buffers(struct rank *rank)
{
    struct sharer *sharer = sharer_join(rank);
    sharer_open(sharer);
    if (rank->index == 0) {
        sharer_remove(sharer, sharer_try(sharer, 2, 1, "only to use up a generation"));
        sharer_add(sharer, 2, 3);
        CHECK_EVENTUALLY(sharer->mapped == 2, SOON);
    }
    rank_barrier(rank);
    sharer->failing = rank->index == 2;
    rank_barrier(rank);
    if (rank->index == 0) {
        /* Only the first region has this generation. */
        sharer->table[0] = sharer->table[REGION_ROW_WORDS(3)] = REGION_USES(2, 41);
        sharer_add(sharer, 2, 1);
        sharer_try(sharer, 9, 1, "it is private");
        CHECK_EVENTUALLY(sharer->mapped == 3 && sharer->failures == 1, SOON);
        buffers_check(rank, sharer);
    }
    rank_barrier(rank);
    sharer_free(sharer);
}

Test(ctl, buffers_shows_state_peers_uses_and_reasons)
{
    job_run(3, show_buffers, NULL);
}
