/* `ferryctl doctor`: looks for what would fail or slow a job from this shell, and says how to fix it. */
#include "daemon/ctl/commands/doctor.h"

#include <errno.h>
#include <glob.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "ipc/queue.h"
#include "ipc/transports.h"

enum { ENOUGH_DESCRIPTORS = 16384 };

/* What the checks have learnt so far. */
static struct {
    struct listing listing;
    bool failed;
    bool system;
    uint64_t descriptor_limit, locked_limit;
    size_t nics_up;
    json_t *rdma_devices; /* that the kernel has, each with its transport */
    json_t *opened;       /* those that the daemon has opened with it, as keys */
} seen;

void finding(const char *check, enum verdict verdict, const char *remedy, const char *format, ...)
{
    static const char *const verdicts[] = {"ok", "warning", "error"};
    char text[2 * LOCATION_ERROR_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    seen.failed |= verdict == VERDICT_ERROR;
    if (seen.listing.json) {
        listing_add(&seen.listing, json_pack("{ss ss so ss?}", "check", check, "verdict", verdicts[verdict],
                                             "finding", text_json(text), "remedy", remedy));
        return;
    }
    printf("%-8s %-12s", verdicts[verdict], check);
    text_print(stdout, text);
    putchar('\n');
    if (remedy)
        printf("%21s-> %s\n", "", remedy);
}

static void status_on_page(const Ferry__Report *report, void *context)
{
    (void)context;
    if (!report->status)
        die("the daemon gave no status");
    seen.system = report->status->system;
    seen.descriptor_limit = report->status->descriptor_limit;
    seen.locked_limit = report->status->has_locked_limit ? report->status->locked_limit : RLIM_INFINITY;
}

/* Returns whether a daemon answers. Otherwise the limits are those that a private daemon would inherit. */
static bool daemon_check(const struct ctl_options *options)
{
    struct rlimit descriptors = {0}, locked = {0};
    getrlimit(RLIMIT_NOFILE, &descriptors);
    getrlimit(RLIMIT_MEMLOCK, &locked);
    seen.descriptor_limit = descriptors.rlim_max;
    seen.locked_limit = locked.rlim_max;

    char errmsg[LOCATION_ERROR_BYTES];
    const struct daemon_connection *daemon;
    int result = daemon_try_connect(options, &daemon, errmsg);
    if (result == 0 && strcmp(daemon->welcome->release, FERRY_VERSION) == 0)
        finding("daemon", VERDICT_OK, NULL, "Ferry %s answers at %s/%s", FERRY_VERSION,
                daemon->location.folder, location_file(&daemon->location, "sock").text);
    else if (result == 0)
        finding("daemon", VERDICT_WARNING,
                "after an upgrade, wait until it has no client, or `ferryctl drain` and restart it",
                "it is Ferry %s, and this ferryctl is %s", daemon->welcome->release, FERRY_VERSION);
    else if ((result == -ENOENT || result == -ECONNREFUSED) && !options->socket &&
             daemon->location.kind != LOCATION_SYSTEM)
        finding("daemon", VERDICT_OK, NULL,
                "none runs, so a job starts a private one; NICs are checked while it runs");
    else
        finding("daemon", VERDICT_ERROR,
                "see its log: `journalctl -u ferryd`, or the .log file beside its socket", "%s", errmsg);
    char other[PATH_MAX];
    if (daemon->location.kind == LOCATION_DEFAULT && location_find_other_version(other))
        finding("daemon", VERDICT_WARNING, "run a system daemon of this release beside it (guide/cluster.md)",
                "the system daemon at %s speaks another version of the protocol", other);
    if (result == 0)
        daemon_query(options, FERRY__QUERY__SUBJECT__STATUS, status_on_page, NULL);
    return result == 0;
}

static void limits_check(bool has_rdma)
{
    bool few = seen.descriptor_limit < ENOUGH_DESCRIPTORS;
    const char *remedy = seen.system ? "raise LimitNOFILE= with `systemctl edit ferryd`"
                                     : "raise `ulimit -Hn` to 16384 or more";
    finding("descriptors", few ? VERDICT_WARNING : VERDICT_OK, few ? remedy : NULL,
            "the daemon's limit is %" PRIu64 "%s", seen.descriptor_limit,
            few ? ", and each registered segment takes one" : "");
    remedy = seen.system ? "set LimitMEMLOCK=infinity with `systemctl edit ferryd`"
                         : "run jobs under `ulimit -l unlimited`";
    if (seen.locked_limit == RLIM_INFINITY)
        finding("memlock", VERDICT_OK, NULL, "the daemon may lock any amount of memory");
    else
        finding("memlock", has_rdma ? VERDICT_WARNING : VERDICT_OK, has_rdma ? remedy : NULL,
                "the daemon may lock %" PRIu64 " KiB, and %s", seen.locked_limit >> 10,
                has_rdma ? "RDMA pins every buffer that it moves" : "only RDMA needs more");
}

static void usages_on_page(const Ferry__Report *report, void *context)
{
    (void)context;
    for (size_t i = 0; i < report->n_usages; i++) {
        const Ferry__UsageReport *usage = report->usages[i];
        if (usage->refusals || (usage->has_limit && usage->used > usage->limit - usage->limit / 10))
            finding("quota", VERDICT_WARNING,
                    "end some of the user's jobs, or raise the limit in ferryd.conf",
                    "user %u holds %" PRIu64 " of %" PRIu64 " %s, and has had %" PRIu64 " refusals",
                    usage->uid, usage->used, usage->limit, usage->resource, usage->refusals);
    }
}

static void rdma_check(const Ferry__NicReport *nic)
{
    size_t length = strcspn(nic->name, ":");
    const json_t *kind = json_object_getn(seen.rdma_devices, nic->name, length);
    if (kind && json_integer_value(kind) != nic->transport)
        return;
    json_object_setn_new(seen.opened, nic->name, length, json_true());
    if (!nic->up)
        finding("nic", VERDICT_WARNING, "check its cable, its interface and the subnet manager", "%s is down",
                nic->name);
    else if (!*nic->address || strncmp(nic->address, "fe80:", 5) == 0)
        finding("gid", VERDICT_WARNING, "give its interface an IP address; `rdma link` names the interface",
                "%s has no routable GID", nic->name);
    else
        finding("nic", VERDICT_OK, NULL, "%s (%s) is up at %s, %s GPUDirect", nic->name, nic->provider,
                nic->address, nic->reaches_gpu ? "with" : "without");
}

static void nics_on_page(const Ferry__Report *report, void *context)
{
    (void)context;
    for (size_t i = 0; i < report->n_nics; i++) {
        const Ferry__NicReport *nic = report->nics[i];
        if (nic->capabilities & TRANSPORT_CAP_RDMA) {
            rdma_check(nic);
        } else if (nic->up && strcmp(nic->name, "lo") != 0) {
            finding("nic", VERDICT_OK, NULL, "%s (%s) is up at %s", nic->name, nic->provider, nic->address);
            seen.nics_up++;
        }
    }
}

/* An EFA is also a verbs device, so the better transport's claim holds. */
static void rdma_devices_find(void)
{
    seen.rdma_devices = json_object();
    for (int kind = 0; kind < TRANSPORT_COUNT; kind++) {
        glob_t found = {0};
        if (transport_infos[kind].devices)
            glob(transport_infos[kind].devices, GLOB_BRACE, NULL, &found);
        for (size_t i = 0; i < found.gl_pathc; i++)
            json_object_set_new(seen.rdma_devices, basename(found.gl_pathv[i]), json_integer(kind));
        globfree(&found);
    }
}

static void nics_check(const struct ctl_options *options)
{
    seen.opened = json_object();
    daemon_query(options, FERRY__QUERY__SUBJECT__NICS, nics_on_page, NULL);
    if (!seen.nics_up)
        finding("nic", VERDICT_WARNING, "bring one up, if jobs are to cross nodes",
                "the daemon has no network interface but loopback");
    const char *name;
    json_t *kind;
    json_object_foreach(seen.rdma_devices, name, kind)
    {
        if (!json_object_get(seen.opened, name))
            finding("nic", VERDICT_WARNING, transport_infos[json_integer_value(kind)].device_advice,
                    "the daemon cannot open %s", name);
    }
}

static void doctor_run(const struct ctl_options *options)
{
    rdma_devices_find();
    seen.listing.json = options->json;
    char errmsg[LOCATION_ERROR_BYTES];
    if (settings_are_good(errmsg))
        finding("settings", VERDICT_OK, NULL, "no value would fail init");
    else
        finding("settings", VERDICT_ERROR, "correct it; `ferryctl settings` lists what each takes", "%s",
                errmsg);
    char path[PATH_MAX];
    if (abi_find(ABI_NCCL, path) && abi_find(ABI_RCCL, path))
        finding("library", VERDICT_OK, NULL, "Ferry %s, with the back ends %s", FERRY_VERSION,
                BUILT_BACKENDS);
    else
        finding("library", VERDICT_WARNING, "keep lib/ beside ferryctl's bin/, or `ferryctl run` fails",
                "cannot read %s: %m", path);
    gpus_check();
    bool answers = daemon_check(options);
    limits_check(json_object_size(seen.rdma_devices) > 0);
    if (answers) {
        daemon_query(options, FERRY__QUERY__SUBJECT__USERS, usages_on_page, NULL);
        nics_check(options);
    }
    if (options->json)
        listing_finish(&seen.listing, "");
    if (seen.failed)
        exit(EXIT_FAILURE);
}

const struct command doctor_command = {"doctor", "check this node, and say how to fix it", 0, doctor_run};
