/* `ferryctl run`: starts a program with Ferry in place of its NCCL or RCCL. */
#include <elf.h>
#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "daemon/ctl/ctl.h"
#include "ipc/settings.h"

enum { EXIT_CANNOT_RUN = 126, EXIT_NOT_FOUND = 127 };

static const char *const sonames[] = {[ABI_NCCL] = "libnccl.so.2", [ABI_RCCL] = "librccl.so.1"};

bool abi_find(enum abi abi, char path[PATH_MAX])
{
    char own[PATH_MAX] = "";
    if (readlink("/proc/self/exe", own, sizeof own - 1) < 0)
        die("cannot read /proc/self/exe: %m");
    snprintf(path, PATH_MAX, "%.4000s/lib/ferry/%s", dirname(dirname(own)), sonames[abi]);
    return access(path, R_OK) == 0;
}

/* Searches as execvp() does. */
static int program_open(const char *name)
{
    if (strchr(name, '/'))
        return open(name, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    for (const char *folder = getenv("PATH"); folder;) {
        char path[PATH_MAX];
        int length = (int)strcspn(folder, ":");
        snprintf(path, sizeof path, "%.*s%s%s", length, folder, length ? "/" : "", name);
        if (access(path, X_OK) == 0)
            return open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
        folder = folder[length] ? folder + length + 1 : NULL;
    }
    return -1;
}

static bool entry_read(int fd, uint64_t table, uint64_t index, void *entry, size_t size)
{
    return pread(fd, entry, size, (off_t)(table + index * size)) == (ssize_t)size;
}

static enum abi needs_search(int fd, const Elf64_Shdr *dynamic, const Elf64_Shdr *strings)
{
    Elf64_Dyn entry;
    for (uint64_t i = 0; entry_read(fd, dynamic->sh_offset, i, &entry, sizeof entry) && entry.d_tag; i++) {
        char name[16] = "";
        if (entry.d_tag == DT_NEEDED)
            entry_read(fd, strings->sh_offset + entry.d_un.d_val, 0, name, sizeof name - 1);
        for (enum abi abi = ABI_NCCL; abi <= ABI_RCCL; abi++)
            if (strcmp(name, sonames[abi]) == 0)
                return abi;
    }
    return ABI_UNKNOWN;
}

/* The ABI that the program itself is linked against. */
static enum abi needs_read(int fd)
{
    Elf64_Ehdr file;
    Elf64_Shdr section, strings;
    if (!entry_read(fd, 0, 0, &file, sizeof file) || memcmp(file.e_ident, ELFMAG, SELFMAG) != 0 ||
        file.e_ident[EI_CLASS] != ELFCLASS64)
        return ABI_UNKNOWN;
    for (unsigned i = 0; i < file.e_shnum && entry_read(fd, file.e_shoff, i, &section, sizeof section); i++)
        if (section.sh_type == SHT_DYNAMIC &&
            entry_read(fd, file.e_shoff, section.sh_link, &strings, sizeof strings))
            return needs_search(fd, &section, &strings);
    return ABI_UNKNOWN;
}

/* Only one ABI is preloaded: with both, a program could end up using two copies of the library. */
static enum abi abi_choose(const char *program)
{
    enum abi abi = needs_read(program_open(program));
    long long backend = setting_int(SETTING_FERRY_BACKEND);
    if (abi != ABI_UNKNOWN)
        return abi;
    return backend == BACKEND_HIP || (backend != BACKEND_CUDA && access("/dev/kfd", F_OK) == 0) ? ABI_RCCL
                                                                                                : ABI_NCCL;
}

/* An existing LD_PRELOAD stays in front, where a profiler that wraps the API must be. */
static void run_run(const struct ctl_options *options)
{
    char path[PATH_MAX], *preload;
    const char *earlier = getenv("LD_PRELOAD");
    if (!abi_find(options->abi ? options->abi : abi_choose(options->arguments[0]), path))
        die("cannot read %s: %m; keep lib/ beside ferryctl's bin/", path);
    if (strpbrk(path, " :"))
        die("LD_PRELOAD cannot hold %s, which has a space or a colon; move Ferry", path);
    if (asprintf(&preload, "%s%s%s", earlier ? earlier : "", earlier && *earlier ? ":" : "", path) < 0 ||
        setenv("LD_PRELOAD", preload, true) != 0 || setenv("VLLM_NCCL_SO_PATH", path, true) != 0)
        die("out of memory");
    free(preload);
    execvp(options->arguments[0], options->arguments);
    int error = errno;
    fprintf(stderr, "ferryctl: cannot run `%s`: %s\n", options->arguments[0], strerror(error));
    exit(error == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN);
}

const struct command run_command = {"run", "run a program on Ferry in place of its NCCL or RCCL",
                                    TAKES_PROGRAM | NO_SOCKET | TEXT_ONLY, run_run};
