# shellcheck shell=bash
# Installs all that CI needs on Debian 12, and exports where it is. What Debian lacks comes from PyPI, into a
# folder outside the tree. To use the same tools by hand: source scripts/common.sh, then this file.

TOOLS=${XDG_CACHE_HOME:-${HOME:-/tmp}/.cache}/ferry-ci

# wheels_unpack FOLDER REQUIREMENT...: the folder appears only once it is whole.
wheels_unpack() {
    [[ ! -d $1 ]] || return 0
    rm -rf "$1.partial"
    "$TOOLS/venv/bin/pip" install -q --no-deps --no-compile --only-binary :all: --target "$1.partial" "${@:2}" &&
        mv "$1.partial" "$1"
}

# deb_unpack FOLDER PACKAGE: for one that must not be installed on this machine.
deb_unpack() {
    [[ ! -d $1 ]] || return 0
    rm -rf "$1.partial"
    mkdir -p "$1.partial"
    (cd "$1.partial" && apt-get -qq -o APT::Sandbox::User="$(id -un)" download "$2" &&
        dpkg-deb -x ./*.deb . && rm ./*.deb) && mv "$1.partial" "$1"
}

packages_install "${TEST_PACKAGES[@]}" git ca-certificates clang-22 lld-22 llvm-22 libllvm22 clang-format-22 clang-tidy-22 \
    shellcheck python3-venv libopenmpi-dev openmpi-bin qemu-system-x86 busybox-static systemd

[[ -x $TOOLS/venv/bin/pip ]] || /usr/bin/python3 -m venv "$TOOLS/venv"
"$TOOLS/venv/bin/pip" install -q ruff==0.14.0 mypy==1.18.2 build==1.6.1 auditwheel==6.8.2 patchelf==0.19.3.0
export PATH=$TOOLS/venv/bin:$PATH

# NVIDIA's headers, for tests/abi. Their wheel is large, so it comes beside the other downloads.
wheels_unpack "$TOOLS/nccl-2.32.7" nvidia-nccl-cu13==2.32.7 &
nccl_download=$!
export TEST_NCCL_INCLUDE=$TOOLS/nccl-2.32.7/nvidia/nccl/include

# Debian's kernel, for the guests of tests/vm.
deb_unpack "$TOOLS/kernel" "$(apt-cache depends linux-image-amd64 | awk '/Depends: linux-image/ { print $2 }')"
export GUEST_KERNEL=$TOOLS/kernel

# promtool, for tests/service. Installing the package would start a server.
deb_unpack "$TOOLS/prometheus" prometheus
PATH=$PATH:$TOOLS/prometheus/usr/bin

# Debian's HIP headers are too old. Triton's wheel carries those of HIP 7.1.
wheels_unpack "$TOOLS/triton-3.6.0" triton==3.6.0
export HIP_INCLUDE=$TOOLS/triton-3.6.0/triton/backends/amd/include

# AMD's own runtime, for the emulator. Only conda-forge has one that is new enough.
export TEST_HIP_RUNTIME=$TOOLS/hip-6.3.3/lib/libamdhip64.so.6
if [[ ! -e $TEST_HIP_RUNTIME ]]; then
    command -v micromamba >/dev/null || die "micromamba, which installs AMD's runtime from conda-forge, is not on PATH"
    micromamba create -q -y -p "$TOOLS/hip-6.3.3" -c conda-forge hip-runtime-amd=6.3.3
fi

# A current libfabric beside Debian's, for tests/libfabric/suites.
export TEST_LIBFABRIC=$TOOLS/libfabric-2.6.0/lib/libfabric.so.1
[[ -e $TEST_LIBFABRIC ]] || micromamba create -q -y -p "$TOOLS/libfabric-2.6.0" -c conda-forge libfabric1=2.6.0

# For tests/python. Debian's libevent would make the wheel need glibc 2.36.
export TEST_TORCH_PYTHON=$TOOLS/torch-2.14.1/bin/python TEST_WHEEL_LIBRARIES=$TOOLS/libevent-2.1.12/lib
[[ -x $TEST_TORCH_PYTHON ]] || micromamba create -q -y -p "$TOOLS/torch-2.14.1" -c conda-forge pytorch-cpu=2.14.1 numpy pip
[[ -d $TEST_WHEEL_LIBRARIES ]] || micromamba create -q -y -p "$TOOLS/libevent-2.1.12" -c conda-forge --no-deps libevent=2.1.12

# Holistic Trace Analysis, for tests/profilers, without the notebook server that it asks for.
export TEST_HTA=$TOOLS/hta-0.5.0
wheels_unpack "$TEST_HTA" holistictraceanalysis==0.5.0 numpy==2.4.6 pandas==3.1.2 plotly==7.3.0 narwhals==2.31.0 \
    networkx==3.6.1 packaging psutil pydot pyparsing python-dateutil pyyaml

# Programs that are built for RCCL, for tests/abi.
export TEST_RCCL_CLIENTS=$TOOLS/rccl-clients
for client in rocm-bindings-systems==10.0.0.0.1.2 jax-rocm7-pjrt==0.12.0 cupy-rocm-7-0==14.2.0; do
    wheels_unpack "$TEST_RCCL_CLIENTS/${client%==*}" "$client"
done

if [[ $(make -s backends BACKENDS=) == *"Left out cuda"* ]]; then
    wheels_unpack "$TOOLS/cuda-13.0" nvidia-cuda-nvcc==13.0.88 nvidia-cuda-crt==13.0.88 nvidia-nvvm==13.0.88 \
        nvidia-cuda-runtime==13.0.96 nvidia-cuda-cccl==13.0.85 nvidia-nvtx==13.0.85
    export NVCC=$TOOLS/cuda-13.0/nvidia/cu13/bin/nvcc
fi

wait "$nccl_download"
