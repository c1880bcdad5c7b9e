/* Small jobs, and ways to look at what they leave. */
#include "tests/history/history.h"

#include <stdio.h>
#include <sys/stat.h>

void history_open(void)
{
    sandbox_open();
    CHECK(!setenv("FERRY_BACKEND", "host", 1) && !unsetenv("TEST_NODES"));
}

ncclComm_t comm_open(struct rank *rank, const char *name)
{
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    ncclComm_t comm;
    if (name)
        config.commName = name;
    CHECK_NCCL(ncclCommInitRankConfig(&comm, rank->count, context_share_id(rank), rank->index, &config));
    return comm;
}

void all_reduce_repeat(ncclComm_t comm, int times)
{
    float values[VALUES] = {0};
    while (times--)
        CHECK_NCCL(ncclAllReduce(values, values, VALUES, ncclFloat, ncclSum, comm, NULL));
}

void job_completing(struct rank *rank)
{
    ncclComm_t comm = comm_open(rank, NULL);
    all_reduce_repeat(comm, rank->argument ? *(const int *)rank->argument : 1);
    CHECK_NCCL(ncclCommDestroy(comm));
}

void job_pausing(struct rank *rank)
{
    ncclComm_t comm = comm_open(rank, NULL);
    all_reduce_repeat(comm, 1);
    job_post(rank->job, EVENT_READY);
    job_await(rank->job, EVENT_PROCEED, 1);
    all_reduce_repeat(comm, 1);
    CHECK_NCCL(ncclCommDestroy(comm));
}

const json_t *json_at(const json_t *json, const char *path)
{
    const json_t *found = json;
    for (const char *at = path; found && *at; at += *at == '/') {
        size_t length = strcspn(at, "/");
        found = json_is_array(found) ? json_array_get(found, strtoul(at, NULL, 10))
                                     : json_object_getn(found, at, length);
        at += length;
    }
    CHECKF(found, "no %s in %s", path, json_dumps(json, JSON_ENCODE_ANY));
    return found;
}

json_t *history_await(size_t jobs, size_t ranks)
{
    for (double deadline = clock_now() + SOON;; clock_sleep(0.05)) {
        json_t *list = ferryctl_json("history");
        if (json_array_size(list) == jobs &&
            json_array_size(json_at(json_array_get(list, jobs - 1), "comms/0/ranks")) >= ranks)
            return list;
        CHECKF(clock_now() < deadline, "not %zu jobs: %s", jobs, json_dumps(list, 0));
        json_decref(list);
    }
}

struct path history_folder(void)
{
    char name[64];
    snprintf(name, sizeof name, "history-%u", geteuid());
    return sandbox_path(name);
}

size_t history_files(struct path *first)
{
    char pattern[PATH_MAX + 16];
    glob_t found = {0};
    snprintf(pattern, sizeof pattern, "%s/*.history", history_folder().text);
    glob(pattern, 0, NULL, &found);
    size_t count = found.gl_pathc;
    if (first && count)
        snprintf(first->text, sizeof first->text, "%s", found.gl_pathv[0]);
    globfree(&found);
    return count;
}

void history_file_put(const char *name, const void *bytes, size_t size)
{
    char path[PATH_MAX + NAME_MAX];
    mkdir(history_folder().text, 0700);
    snprintf(path, sizeof path, "%s/%s", history_folder().text, name);
    FILE *file = fopen(path, "we");
    CHECK(file && fwrite(bytes, 1, size, file) == size && fclose(file) == 0);
}
