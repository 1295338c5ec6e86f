#!/bin/bash
# One run on several nodes: `sbatch scripts/nodes.slurm fineweb train.seq_len=8192`, from a checkout that all nodes
# share, with the environment active. To resume, submit it again with the run folder in place of the config.
#SBATCH --job-name=speedrun
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=01:00:00
# Two to three minutes before the time is up, tell the run to save and stop.
#SBATCH --signal=TERM@120
set -euo pipefail
# By default torchrun kills the ranks 30 seconds after passing that signal on. An older one ignores this setting.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=110
# Where a node's name does not lead to the network between the nodes, name its interface:
# export GLOO_SOCKET_IFNAME=eth0 NCCL_SOCKET_IFNAME=eth0

mapfile -t hosts < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
# If one node's torchrun fails, even before the ranks have met, Slurm ends the others.
srun --kill-on-bad-exit=1 --cpus-per-task "$SLURM_CPUS_PER_TASK" \
    torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc_per_node gpu \
    --rdzv_backend c10d --rdzv_id "$SLURM_JOB_ID" --rdzv_endpoint "${hosts[0]}:29500" train_gpt.py "$@"
