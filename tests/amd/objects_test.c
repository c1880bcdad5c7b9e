/* Reads the descriptor of each kernel in each AMD code object that the library embeds. */
#include "tests/amd/amd.h"

#include "kernels/gpu/images.h"
#include "tests/support/sandbox.h"

#include <elf.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

TestSuite(objects, .init = hip_require, .timeout = TEST_SECONDS);

/* What every launch adds. */
enum { DYNAMIC_LDS_BYTES = 0 };

enum { MAX_KERNELS = 64, KERNARG_MOST_BYTES = 4096 };
enum { ENABLES_PRIVATE_SEGMENT = 1 << 0, USES_DYNAMIC_STACK = 1 << 11 };

/* As "Kernel Descriptor" in LLVM's guide to the AMDGPU back end lays it out. */
struct descriptor {
    uint32_t lds_bytes, scratch_bytes, kernarg_bytes;
    unsigned char unused[40];
    uint32_t resources_2;
    uint16_t properties;
};

struct kernel {
    const char *name;
    struct descriptor descriptor;
};

static unsigned lds_budget(const char *arch)
{
    return strcmp(arch, "gfx950") == 0 ? 160 * KIB : 64 * KIB;
}

static bool kernel_uses_scratch(const struct descriptor *kernel)
{
    return kernel->scratch_bytes || (kernel->resources_2 & ENABLES_PRIVATE_SEGMENT) ||
           (kernel->properties & USES_DYNAMIC_STACK);
}

/* Each has a symbol NAME.kd. */
static size_t kernels_read(const char *image, struct kernel kernels[static MAX_KERNELS])
{
    const Elf64_Ehdr *header = (const Elf64_Ehdr *)image;
    const Elf64_Shdr *sections = (const Elf64_Shdr *)(image + header->e_shoff), *table = sections;
    size_t count = 0;

    CHECK(memcmp(image, ELFMAG, SELFMAG) == 0 && header->e_machine == EM_AMDGPU);
    while (table->sh_type != SHT_DYNSYM)
        CHECK(++table < sections + header->e_shnum);
    for (size_t i = 0; i < table->sh_size / sizeof(Elf64_Sym); i++) {
        const Elf64_Sym *symbol = (const Elf64_Sym *)(image + table->sh_offset) + i;
        const char *name = image + sections[table->sh_link].sh_offset + symbol->st_name;
        if (!strrchr(name, '.') || strcmp(strrchr(name, '.'), ".kd") != 0)
            continue;
        const Elf64_Shdr *home = &sections[symbol->st_shndx];
        CHECK(count < MAX_KERNELS);
        kernels[count].name = name;
        memcpy(&kernels[count++].descriptor, image + home->sh_offset + (symbol->st_value - home->sh_addr),
               sizeof(struct descriptor));
    }
    return count;
}

static void image_check(const struct gpu_image *image)
{
    struct kernel kernels[MAX_KERNELS];
    size_t count = kernels_read(image->data, kernels);

    CHECKF(count > 0, "the code object for %s has no kernel", image->arch);
    for (const struct kernel *kernel = kernels; kernel < kernels + count; kernel++) {
        const struct descriptor *facts = &kernel->descriptor;
        CHECKF(strstr(kernel->name, "ncclKernel_") == kernel->name,
               "trace tools would count %s as computation", kernel->name);
        CHECKF(!kernel_uses_scratch(facts), "%s for %s uses scratch, %u bytes a thread", kernel->name,
               image->arch, facts->scratch_bytes);
        CHECKF(facts->lds_bytes + DYNAMIC_LDS_BYTES <= lds_budget(image->arch),
               "%s for %s uses %u bytes of LDS", kernel->name, image->arch,
               facts->lds_bytes + DYNAMIC_LDS_BYTES);
        CHECKF(facts->kernarg_bytes <= KERNARG_MOST_BYTES, "%s for %s takes %u bytes of arguments",
               kernel->name, image->arch, facts->kernarg_bytes);
    }
}

Test(objects, use_no_scratch_and_fit_their_lds)
{
    int checked = 0;

    for (const struct gpu_image *image = gpu_images; image->backend; image++) {
        if (strcmp(image->backend, "hip") == 0) {
            image_check(image);
            checked++;
        }
    }
    CHECK(checked > 0);
}

Test(objects, are_of_a_version_that_hip_6_2_reads)
{
    enum { CODE_OBJECT_V5 = 3 };

    for (const struct gpu_image *image = gpu_images; image->backend; image++)
        if (strcmp(image->backend, "hip") == 0)
            CHECK_EQ(((const Elf64_Ehdr *)image->data)->e_ident[EI_ABIVERSION], CODE_OBJECT_V5);
}

/* Before the next access to memory. These are gfx9's encodings. */
static bool wait_follows(const uint32_t *word, const uint32_t *end)
{
    enum { FLAT = 0x37, MUBUF = 0x38 };

    for (; word < end && *word >> 26 != FLAT && *word >> 26 != MUBUF; word++)
        if ((*word & 0xffffc00f) == 0xbf8c0000) /* s_waitcnt vmcnt(0) */
            return true;
    return false;
}

/* Returns how many there are. */
static int write_backs_check(const struct gpu_image *image)
{
    const Elf64_Ehdr *header = image->data;
    const Elf64_Shdr *sections = (const Elf64_Shdr *)((const char *)header + header->e_shoff);
    int count = 0;

    for (const Elf64_Shdr *section = sections; section < sections + header->e_shnum; section++) {
        const uint32_t *code = (const uint32_t *)((const char *)header + section->sh_offset);
        const uint32_t *end = section->sh_flags & SHF_EXECINSTR ? code + section->sh_size / 4 : code;
        for (const uint32_t *word = code; end - word > 1; word++) {
            if ((word[0] & 0xffff3fff) != 0xe0a00000 || word[1]) /* buffer_wbl2 */
                continue;
            CHECKF(wait_follows(word + 2, end), "for %s, nothing waits for the buffer_wbl2 at %#lx",
                   image->arch, section->sh_addr + 4 * (word - code));
            count++;
        }
    }
    return count;
}

/* Some compilers drop that wait from a release fence, and a flag can then overtake its data. */
Test(objects, wait_for_each_write_back_of_the_l2_cache)
{
    for (const struct gpu_image *image = gpu_images; image->backend; image++)
        if (strncmp(image->arch, "gfx9", 4) == 0)
            CHECKF(write_backs_check(image) > 0, "the code for %s never writes its cache back", image->arch);
}

Test(objects, that_use_scratch_are_found_out)
{
    struct kernel kernels[MAX_KERNELS] = {0};
    int file = open(build_path("tests/amd-scratch.image").text, O_RDONLY | O_CLOEXEC);
    CHECK(file >= 0);
    const char *image = mmap(NULL, (size_t)lseek(file, 0, SEEK_END), PROT_READ, MAP_PRIVATE, file, 0);
    CHECK(image != MAP_FAILED);
    close(file);

    CHECK_EQ(kernels_read(image, kernels), 1);
    CHECK(kernel_uses_scratch(&kernels->descriptor));
    CHECK(kernels->descriptor.resources_2 & ENABLES_PRIVATE_SEGMENT);
    CHECK_EQ(kernels->descriptor.lds_bytes, 4096);
}
