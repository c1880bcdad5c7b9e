/* A profiler that prints each range, as a ROCTX library and as one that NVTX injects. */
#include <stdio.h>

#pragma GCC visibility push(default)

int roctxRangePushA(const char *name)
{
    return fprintf(stderr, "roctx %s(", name);
}

int roctxRangePop(void)
{
    return fprintf(stderr, ")");
}

#ifdef HAVE_NVTX
#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>

static nvtxDomainHandle_t domain_create(const char *name)
{
    return (nvtxDomainHandle_t)name;
}

static int domain_push(nvtxDomainHandle_t domain, const nvtxEventAttributes_t *range)
{
    return fprintf(stderr, "nvtx %s %s %llu(", (const char *)domain, range->message.ascii,
                   (unsigned long long)range->payload.ullValue);
}

static int domain_pop(nvtxDomainHandle_t domain)
{
    (void)domain;
    return fprintf(stderr, ")");
}

int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t table_get)
{
    const NvtxExportTableCallbacks *callbacks = table_get(NVTX_ETID_CALLBACKS);
    NvtxFunctionTable table;
    unsigned size;

    if (!callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE2, &table, &size))
        return 0;
    *table[NVTX_CBID_CORE2_DomainCreateA] = (NvtxFunctionPointer)domain_create;
    *table[NVTX_CBID_CORE2_DomainRangePushEx] = (NvtxFunctionPointer)domain_push;
    *table[NVTX_CBID_CORE2_DomainRangePop] = (NvtxFunctionPointer)domain_pop;
    return 1;
}
#endif
