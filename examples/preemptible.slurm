#!/bin/bash
# sbatch examples/preemptible.slurm /shared/runs/preemptible
#
# Ten minutes before its time limit, the job saves and puts itself back in the queue.
# It has been run against stand-ins for Slurm's commands, never by a real Slurm.
# The torchrun of torch 2.9 has no --shutdown-timeout, and allows only 30 seconds.
#
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append

# B: sends the signal to this shell alone. scancel then reaches every node's torchrun,
# and not this shell.
warned=
trap 'warned=1; scancel --signal=TERM "$SLURM_JOB_ID"' USR1

head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

# torchrun passes SIGTERM on, and kills its ranks after --shutdown-timeout seconds. It
# then exits with an error even if all went well, which must not end the other nodes.
srun --kill-on-bad-exit=0 --wait=0 \
    bash -c 'exec torchrun --node-rank="$SLURM_NODEID" "$@"' torchrun \
    --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="$SLURM_GPUS_ON_NODE" \
    --master-addr="$head" --master-port="${MASTER_PORT:-29500}" \
    --shutdown-timeout=540 \
    examples/preemptible.py "$@" &

# A trap runs only while the shell is in `wait`, and it ends that wait early.
wait $!
status=$?
if [ -n "$warned" ]; then
    wait
    scontrol requeue "$SLURM_JOB_ID"
else
    exit $status
fi
