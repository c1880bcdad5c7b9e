"""libferry through ctypes, on its host back end. A call releases the GIL, and returns with its result."""

import ctypes
import functools
from ctypes import c_char_p, c_float, c_int, c_size_t, c_uint, c_void_p

from torch.distributed import DistBackendError

from ferry import PREFIX

IN_PROGRESS = 7
UINT8 = 1
SUM, PRODUCT, MAX, MIN, AVG = range(5)
SCALAR_HOST_IMMEDIATE = 1


class UniqueId(ctypes.Structure):
    _fields_ = [("internal", ctypes.c_ubyte * 128)]


class Config(ctypes.Structure):
    """ncclConfig_t as NCCL 2.14 had it, which ends with the one field that is needed."""

    _fields_ = [("size", c_size_t), ("magic", c_uint), ("version", c_uint), ("blocking", c_int)]


NON_BLOCKING = Config(ctypes.sizeof(Config), 0xCAFEBEEF, 21400, 0)

_BUFFERS = (c_void_p, c_void_p, c_size_t, c_int)  # input, output, count and type
_QUEUE = (c_void_p, c_void_p)  # communicator and stream

# The functions that raise their errors.
_ARGUMENTS: dict[str, list[type]] = {
    "ncclGetUniqueId": [c_void_p],
    "ncclCommInitRank": [c_void_p, c_int, UniqueId, c_int],
    "ncclCommInitRankConfig": [c_void_p, c_int, UniqueId, c_int, c_void_p],
    "ncclCommGetAsyncError": [c_void_p, c_void_p],
    "ncclRedOpCreatePreMulSum": [c_void_p, c_void_p, c_int, c_int, c_void_p],
    "ncclRedOpDestroy": [c_int, c_void_p],
    "ncclGroupStart": [],
    "ncclGroupEnd": [],
    "ncclAllReduce": [*_BUFFERS, c_int, *_QUEUE],
    "ncclReduce": [*_BUFFERS, c_int, c_int, *_QUEUE],
    "ncclReduceScatter": [*_BUFFERS, c_int, *_QUEUE],
    "ncclAllGather": [*_BUFFERS, *_QUEUE],
    "ncclBroadcast": [*_BUFFERS, c_int, *_QUEUE],
    "ncclGather": [*_BUFFERS, c_int, *_QUEUE],
    "ncclAlltoAll": [*_BUFFERS, *_QUEUE],
    "ncclAlltoAllv": [*[c_void_p] * 6, c_int, *_QUEUE],
    "ncclSend": [c_void_p, c_size_t, c_int, c_int, *_QUEUE],
    "ncclRecv": [c_void_p, c_size_t, c_int, c_int, *_QUEUE],
    "ferryAllReduceRmsNorm": [*[c_void_p] * 5, c_size_t, c_size_t, c_float, c_int, *_QUEUE],
}


def load(path: str) -> ctypes.CDLL:
    library = ctypes.CDLL(str(PREFIX / "lib" / path))
    library.ncclGetLastError.restype = c_char_p
    for name, arguments in _ARGUMENTS.items():
        function = getattr(library, name)
        function.argtypes, function.restype = arguments, functools.partial(_check, library)
    return library


def _check(library: ctypes.CDLL, result: int) -> int:
    if result and result != IN_PROGRESS:
        raise DistBackendError(f"Ferry: {library.ncclGetLastError(None).decode(errors='replace')}")
    return result


lib = load("libferry.so.1")
lib.ferryCommOutstandingSends.argtypes = (c_void_p, c_void_p)
_check(lib, lib.ferryUseHost())


def is_in_progress(comm: c_void_p) -> bool:
    """Raises the communicator's error, if it has one."""
    state = c_int()
    lib.ncclCommGetAsyncError(comm, ctypes.byref(state))
    return _check(lib, state.value) == IN_PROGRESS


def can_run_ahead(comm: c_void_p) -> bool:
    """Whether a send of a few MiB would finish without its receiver, whatever the size of the one before it."""
    count = c_size_t()
    return not lib.ferryCommOutstandingSends(comm, ctypes.byref(count)) and count.value <= 1


class Group:
    """The calls in a `with Group():` run together when it ends."""

    def __enter__(self) -> None:
        lib.ncclGroupStart()

    def __exit__(self, *exception: object) -> None:
        lib.ncclGroupEnd()
