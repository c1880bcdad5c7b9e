/* Writes the driver's files in sysfs on demand. Node 0 is the CPU, and the GPUs follow. */
#include <errno.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "tests/emulator/driver/driver.h"

enum { LINK_PCIE = 2, LINK_XGMI = 11, HEAP_SYSTEM = 0, HEAP_PUBLIC = 1 };

/* A node's links lead to the other nodes in order. Gives -1 beyond the last. */
static int link_peer(int node, int link)
{
    for (int peer = 0; peer <= settings_get()->gpus; peer++)
        if (peer != node && (!node || !peer || gpus_are_linked(node - 1, peer - 1)) && link-- == 0)
            return peer;
    return -1;
}

static int link_count(int node)
{
    int count = 0;
    while (link_peer(node, count) >= 0)
        count++;
    return count;
}

static void cpu_write(FILE *file)
{
    fprintf(file, "cpu_cores_count %ld\nsimd_count 0\ncaches_count 0\n", sysconf(_SC_NPROCESSORS_ONLN));
}

static void gpu_write(FILE *file, int node)
{
    const struct settings *settings = settings_get();
    fprintf(file, "simd_count %d\ncu_per_simd_array %d\n", 4 * settings->compute_units,
            settings->compute_units);
    fprintf(file, "gfx_target_version 90402\nhive_id %d\n", settings->peers);
    fprintf(file, "location_id %d\nunique_id %d\ndrm_render_minor %d\n", node << 12, 0x7e570000 + node,
            FIRST_RENDER_MINOR + node - 1);
    fputs("vendor_id 4098\ndevice_id 29857\ncapability 611820160\nfw_version 150\nsdma_fw_version 19\n"
          "cpu_cores_count 0\ncaches_count 2\nsimd_id_base 2147483648\nnum_xcc 1\narray_count 1\n"
          "simd_arrays_per_engine 1\nsimd_per_cu 4\nmax_waves_per_simd 8\nwave_front_size 64\n"
          "lds_size_in_kb 64\nnum_gws 64\nmax_slots_scratch_cu 32\nnum_cp_queues 24\nnum_sdma_engines 2\n"
          "num_sdma_queues_per_engine 8\nmax_engine_clk_fcompute 2100\n",
          file);
}

static void node_write(FILE *file, int node)
{
    fprintf(file, "mem_banks_count 1\nio_links_count %d\np2p_links_count 0\nmax_engine_clk_ccompute 2000\n",
            link_count(node));
    if (node == 0)
        cpu_write(file);
    else
        gpu_write(file, node);
}

static void link_write(FILE *file, int node, int link)
{
    int peer = link_peer(node, link);
    bool xgmi = node && peer;
    fprintf(file, "type %d\nnode_from %d\nnode_to %d\nweight %d\n", xgmi ? LINK_XGMI : LINK_PCIE, node, peer,
            xgmi ? 15 : 20);
    fputs("min_bandwidth 64000\nmax_bandwidth 64000\nflags 1\n", file);
}

static void memory_write(FILE *file, int node)
{
    fprintf(file, "heap_type %d\nsize_in_bytes %lu\nflags 0\nwidth 8192\nmem_clk_max 1300\n",
            node ? HEAP_PUBLIC : HEAP_SYSTEM, GPU_MEMORY_BYTES);
}

static bool node_file_write(FILE *file, int node, const char *name)
{
    int index = (int)strtol(name + strcspn(name, "0123456789"), NULL, 10);

    if (strcmp(name, "/gpu_id") == 0)
        fprintf(file, "%d\n", node ? FIRST_GPU_ID + node - 1 : 0);
    else if (strcmp(name, "/properties") == 0)
        node_write(file, node);
    else if (strcmp(name, "/mem_banks/0/properties") == 0)
        memory_write(file, node);
    else if (fnmatch("/io_links/*/properties", name, 0) == 0 && index < link_count(node))
        link_write(file, node, index);
    else if (fnmatch("/caches/[01]/properties", name, 0) == 0)
        fprintf(file, "processor_id_low 2147483648\nlevel %d\nsize %d\ncache_line_size 128\ntype 9\n",
                index + 1, index ? 4096 : 32);
    else
        return false;
    return true;
}

static bool file_write(FILE *file, const char *path)
{
    if (strcmp(path, "generation_id") == 0)
        return fputs("1\n", file) >= 0;
    if (strcmp(path, "system_properties") == 0)
        return fputs("platform_oem 0\nplatform_id 0\nplatform_rev 0\n", file) >= 0;
    if (strncmp(path, "nodes/", strlen("nodes/")) != 0)
        return false;
    char *name;
    long node = strtol(path + strlen("nodes/"), &name, 10);
    return node <= settings_get()->gpus && node_file_write(file, (int)node, name);
}

FILE *topology_open(const char *path)
{
    FILE *file = fmemopen(NULL, 4096, "w+");
    if (file && !file_write(file, path)) {
        fclose(file);
        errno = ENOENT;
        return NULL;
    }
    return file && fseek(file, 0, SEEK_SET) == 0 ? file : NULL;
}
