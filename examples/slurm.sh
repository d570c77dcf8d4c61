#!/bin/bash
# A job on several machines that goes on from its snapshot when it is requeued. The arguments are `rlpipe train`'s.
#
#   sbatch examples/slurm.sh pong_ppo                          DDP, with a rank in each process
#   sbatch examples/slurm.sh pong_ppo --collectors 6           a learner, an evaluator and 6 collectors
#
# PROCESSES is the number on each machine. Submit from a shared folder, with rlpipe's venv active.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --open-mode=append

first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
address=$(scontrol show node "$first" | grep -oP 'NodeAddr=\K\S+')
port=$((20000 + SLURM_JOB_ID % 10000))

srun --kill-on-bad-exit --cpus-per-task "$SLURM_CPUS_ON_NODE" \
    bash -c 'exec torchrun --node-rank "$SLURM_NODEID" "$@"' torchrun \
    --nnodes "$SLURM_NNODES" --nproc-per-node "${PROCESSES:-4}" --master-addr "$address" --master-port "$port" \
    -m rlpipe train "$@" --out "runs/slurm_$SLURM_JOB_ID" --resume
