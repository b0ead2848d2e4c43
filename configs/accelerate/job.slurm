#!/bin/bash
# For Slurm: sbatch --nodes 2 --gpus-per-node 4 job.slurm RECIPE [KEY=VALUE]...
# Submit it from the environment that has dondo. After the time limit, submit it again to resume.
#SBATCH --job-name=dondo
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0  # All of each node's memory, which --exclusive does not grant.
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@600
set -euo pipefail

# The launcher would otherwise give the processes 30 s to finish their step and save.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=570
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

srun bash -c 'exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' launch \
  --config_file "$(dondo recipes "accelerate/${LAYOUT:-nodes}")" \
  --num_machines "$SLURM_JOB_NUM_NODES" \
  --num_processes "$((SLURM_JOB_NUM_NODES * SLURM_GPUS_ON_NODE))" \
  --main_process_ip "$first_node" \
  --main_process_port "$((20000 + SLURM_JOB_ID % 10000))" \
  -m dondo train "$@"
