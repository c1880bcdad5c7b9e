/* Addresses in windows: this rank's, and those of its LSA team. */
#ifndef NCCL_DEVICE_PTR_H_
#define NCCL_DEVICE_PTR_H_

#include "coop.h"

#ifdef FERRY_DEVICE_CODE

NCCL_DEVICE_INLINE const ncclWindow_vidmem *ferry_window(ncclWindow_t window)
{
    return (const ncclWindow_vidmem *)((uintptr_t)window & ((1ull << FERRY_WINDOW_ADDRESS_BITS) - 1));
}

NCCL_DEVICE_INLINE void *ferry_pointer(char *const *base, size_t offset)
{
    return (char *)ferry_constant((const unsigned long long *)base) + offset;
}

NCCL_DEVICE_INLINE void *ncclGetLocalPointer(ncclWindow_t window, size_t offset)
{
    return ferry_pointer(&ferry_window(window)->local, offset);
}

NCCL_DEVICE_INLINE void *ncclGetLsaPointer(ncclWindow_t window, size_t offset, int peer)
{
    return ferry_pointer(&ferry_window(window)->lsaBases[peer], offset);
}

/* `peer` is a rank of the communicator. Outside the LSA team it gives NULL, as does the next. */
NCCL_DEVICE_INLINE void *ncclGetPeerPointer(ncclWindow_t window, size_t offset, int peer)
{
    const ncclWindow_vidmem *record = ferry_window(window);
    int lsaPeer = peer - ferry_constant(&record->lsaFirst);

    return lsaPeer >= 0 && lsaPeer < ferry_constant(&record->lsaSize)
               ? ncclGetLsaPointer(window, offset, lsaPeer)
               : nullptr;
}

NCCL_DEVICE_INLINE void *ncclGetPeerPointer(ncclWindow_t window, size_t offset, ncclTeam team, int peer)
{
    const ncclWindow_vidmem *record = ferry_window(window);
    int rank = ferry_constant(&record->lsaFirst) + ferry_constant(&record->lsaRank);

    return ncclGetPeerPointer(window, offset, rank + ferry_team_distance(team, peer));
}

/* These let a kernel for multimem compile. It cannot run, since ncclDevCommCreate() refuses multimem. */
NCCL_DEVICE_INLINE void *ncclGetMultimemPointer(ncclWindow_t, size_t, ncclMultimemHandle multimem)
{
    return multimem.mcBasePtr;
}

NCCL_DEVICE_INLINE void *ncclGetLsaMultimemPointer(ncclWindow_t window, size_t offset,
                                                   const ncclDevComm &comm)
{
    return ncclGetMultimemPointer(window, offset, comm.lsaMultimem);
}

#endif
#ifdef __cplusplus

/* clang-format off */

/* A place in a window, which means the same on every rank. `offset` is in bytes, and arithmetic in elements. */
template <typename T>
struct ncclSymPtr {
    using ElementType = T;
    ncclWindow_t window;
    size_t offset;

    NCCL_HOST_DEVICE_INLINE constexpr ncclSymPtr(ncclWindow_t in = nullptr, size_t at = 0) : window(in), offset(at) {}
    template <typename U>
    NCCL_HOST_DEVICE_INLINE operator ncclSymPtr<U>() const { return {window, offset}; }

    NCCL_HOST_DEVICE_INLINE ncclSymPtr operator+(ptrdiff_t count) const { return {window, offset + (size_t)count * sizeof(T)}; }
    NCCL_HOST_DEVICE_INLINE ncclSymPtr operator-(ptrdiff_t count) const { return *this + -count; }
    NCCL_HOST_DEVICE_INLINE ncclSymPtr &operator+=(ptrdiff_t count) { return *this = *this + count; }
    NCCL_HOST_DEVICE_INLINE ncclSymPtr &operator-=(ptrdiff_t count) { return *this = *this - count; }
    NCCL_HOST_DEVICE_INLINE ptrdiff_t operator-(ncclSymPtr other) const { return (ptrdiff_t)(offset - other.offset) / (ptrdiff_t)sizeof(T); }
    NCCL_HOST_DEVICE_INLINE bool operator==(ncclSymPtr other) const { return window == other.window && offset == other.offset; }
    NCCL_HOST_DEVICE_INLINE bool operator!=(ncclSymPtr other) const { return !(*this == other); }

#ifdef FERRY_DEVICE_CODE
    NCCL_DEVICE_INLINE T *localPtr() const { return (T *)ncclGetLocalPointer(window, offset); }
    NCCL_DEVICE_INLINE T *lsaPtr(int peer) const { return (T *)ncclGetLsaPointer(window, offset, peer); }
    NCCL_DEVICE_INLINE T *peerPtr(int peer) const { return (T *)ncclGetPeerPointer(window, offset, peer); }
    NCCL_DEVICE_INLINE T *peerPtr(ncclTeam team, int peer) const { return (T *)ncclGetPeerPointer(window, offset, team, peer); }
    NCCL_DEVICE_INLINE T *multimemPtr(ncclMultimemHandle multimem) const { return (T *)ncclGetMultimemPointer(window, offset, multimem); }
    NCCL_DEVICE_INLINE T *lsaMultimemPtr(const ncclDevComm &comm) const { return multimemPtr(comm.lsaMultimem); }
#endif
};

/* clang-format on */

#endif
#ifdef FERRY_DEVICE_CODE

/* The buffers that requirements asked for. They start as zeros. */

NCCL_DEVICE_INLINE ncclSymPtr<char> ncclGetResourceBuffer(const ncclDevComm &comm,
                                                          ncclDevResourceHandle handle)
{
    return {comm.resourceWindow, ncclGetResourceBufferOffset(handle)};
}

NCCL_DEVICE_INLINE void *ncclGetResourceBufferLocalPointer(const ncclDevComm &comm,
                                                           ncclDevResourceHandle handle)
{
    return ncclGetResourceBuffer(comm, handle).localPtr();
}

NCCL_DEVICE_INLINE void *ncclGetResourceBufferLsaPointer(const ncclDevComm &comm,
                                                         ncclDevResourceHandle handle, int peer)
{
    return ncclGetResourceBuffer(comm, handle).lsaPtr(peer);
}

NCCL_DEVICE_INLINE void *ncclGetResourceBufferPeerPointer(const ncclDevComm &comm,
                                                          ncclDevResourceHandle handle, ncclTeam team,
                                                          int peer)
{
    return ncclGetResourceBuffer(comm, handle).peerPtr(team, peer);
}

NCCL_DEVICE_INLINE void *ncclGetResourceBufferMultimemPointer(const ncclDevComm &comm,
                                                              ncclDevResourceHandle handle,
                                                              ncclMultimemHandle multimem)
{
    return ncclGetResourceBuffer(comm, handle).multimemPtr(multimem);
}

NCCL_DEVICE_INLINE void *ncclGetResourceBufferLsaMultimemPointer(const ncclDevComm &comm,
                                                                 ncclDevResourceHandle handle)
{
    return ncclGetResourceBuffer(comm, handle).lsaMultimemPtr(comm);
}

#endif
#endif
