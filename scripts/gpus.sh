# shellcheck shell=bash
# Finds the machine's GPUs, and lets several ranks share one.

gpus_present() {
    case ${FERRY_BACKEND:-auto} in
    auto)
        [[ ! -e /dev/kfd ]] || echo hip
        [[ ! -e /dev/nvidiactl ]] || echo cuda
        ;;
    host) ;;
    *) echo "$FERRY_BACKEND" ;;
    esac
}

# Without MPS, processes take turns on an NVIDIA GPU, and each wait for a peer costs a time slice.
mps_start() {
    [[ $1 == cuda && -z ${CUDA_MPS_PIPE_DIRECTORY:-} ]] && command -v nvidia-cuda-mps-control >/dev/null || return 0
    mps_folder=$(mktemp -d)
    export CUDA_MPS_PIPE_DIRECTORY=$mps_folder CUDA_MPS_LOG_DIRECTORY=$mps_folder
    nvidia-cuda-mps-control -d || echo "MPS did not start, so the GPU tests will be slow"
}

mps_stop() {
    [[ -d ${mps_folder:-} ]] || return 0
    echo quit | timeout 30 nvidia-cuda-mps-control || true
    unset CUDA_MPS_PIPE_DIRECTORY CUDA_MPS_LOG_DIRECTORY
    rm -rf "$mps_folder"
}

# gpu_count BACKEND: all of the machine's, visible or not.
gpu_count() {
    case $1 in
    cuda) nvidia-smi -L | grep -c '^GPU' ;;
    hip) cat /sys/class/kfd/kfd/topology/nodes/*/properties | grep -c '^simd_count [1-9]' ;;
    esac
}
