#!/usr/bin/env bash
# One large image on all nodes and GPUs of one job. With seamfree's environment active:
#
#     sbatch configs/allocation.sbatch configs/stack.yaml --input stack.ome.zarr
#
# If the job runs out of time, submit it again: it resumes from its finished chunks.

#SBATCH --job-name=seamfree
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=32
#SBATCH --time=01:00:00

exec python -m pipeline run "$@" --set cluster.kind=allocation
