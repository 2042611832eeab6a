#!/bin/bash
# sbatch examples/train.sbatch examples/mnist.py --checkpoint run
#
# Two minutes before the time limit, the job saves and goes back into the queue. The script must
# use dpt.Checkpointer, with a folder that all nodes share. For GPUs, add --gpus-per-node and set
# DPT_DEVICE=gpu.
#SBATCH --nodes=2
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

dpt-launch --hostfile <(scontrol show hostnames) --nproc-per-node auto \
    --grace-period 100 --max-restarts 2 "$@" &
launcher=$!

# scancel sends SIGTERM, which saves too, but must not requeue.
trap 'is_out_of_time=1; kill -TERM $launcher' USR1
trap 'kill -TERM $launcher' TERM

# A trap cuts `wait` short. Asking again gives the launcher's own status.
while kill -0 $launcher 2>/dev/null; do wait $launcher; done
wait $launcher
status=$?

if [[ $is_out_of_time && $status == 143 ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
