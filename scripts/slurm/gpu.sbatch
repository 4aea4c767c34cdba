#!/bin/bash
# Fine-tunes on NVIDIA GPUs, on any number of nodes, and requeues itself before the time limit:
#
#     sbatch [--nodes 4] scripts/slurm/gpu.sbatch recipes/RECIPE.yaml [flags of sp-train finetune]

# ---- Site settings. sbatch's own flags override the #SBATCH lines. One task for each GPU. ----
#SBATCH --job-name=sp-train
#SBATCH --nodes=1
#SBATCH --gres=gpu:8
#SBATCH --ntasks-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --mem=0
#SBATCH --time=04:00:00
##SBATCH --partition=
##SBATCH --account=
# The warning comes this many seconds before the limit. It has to cover one micro-batch and one save.
#SBATCH --signal=B:USR1@900
#SBATCH --requeue
#SBATCH --open-mode=append

VENV=${VENV:-${VIRTUAL_ENV:-$SLURM_SUBMIT_DIR/.venv}}  # where it does not exist, `python` comes from PATH
MAX_REQUEUES=100
# module load cuda
# export NCCL_SOCKET_IFNAME=ib0
# Ranks also talk host to host, over gloo. Name the interface if a node's name resolves to loopback or a slow network:
# export GLOO_SOCKET_IFNAME=ib0
# ---- End of site settings. ----

set -u
[[ -d $VENV ]] && export PATH=$VENV/bin:$PATH
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-${SLURM_CPUS_PER_TASK:-1}}
requeues=${SLURM_RESTART_COUNT:-0}

# After a requeue the output folder holds this job's own progress.
arguments=()
for argument in "$@"; do
    [[ $argument == --overwrite && $requeues -gt 0 ]] || arguments+=("$argument")
done

# Block distribution puts neighbouring ranks, and so each group, on one node.
srun --kill-on-bad-exit=1 --distribution=block --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
    python -u -m sp_train finetune "${arguments[@]}" &
step=$!

warned=
trap 'warned=1; kill -USR1 $step' USR1  # srun passes it on to the ranks, which save and exit
trap : TERM                             # the ranks get this one from SLURM: stay until they have saved
while kill -0 $step 2>/dev/null; do     # a signal ends `wait` early
    wait $step
done
wait $step
status=$?

if [[ $warned && $status -ne 0 && $requeues -lt $MAX_REQUEUES ]]; then
    echo "The time limit is near: requeueing job $SLURM_JOB_ID."
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
