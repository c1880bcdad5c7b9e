#!/usr/bin/env bash
# usage: build/tests/emulator/run COMMAND...
# Runs the command on emulated AMD GPUs, under AMD's own runtime (docs/internals/amd.md). `make emulator` installs this.
set -eu
folder=$(dirname "$(realpath "$0")")
unset HIP_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES CUDA_VISIBLE_DEVICES
export FERRY_BACKEND=hip HSA_ENABLE_SDMA=0 EMULATOR_GPUS=${EMULATOR_GPUS:-8} LD_PRELOAD=$folder/libemulator.so
export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$folder/lib
exec "$@"
