#!/bin/bash
#SBATCH --job-name=feed-example
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --mem=2G
#SBATCH --time=10
#
# Two ranks train on batches from a feed server. Submit it from the folder that holds it.
# On a cluster the server runs on the storage host, and the job has only the last three lines.
# Here the job starts its own, on loopback, which the sandbox's two nodes share.
set -euo pipefail

python=$(dirname "$(readlink -f "$(command -v sfit)")")/python # of slurmfit's own environment
work=$(mktemp -d -p "$PWD")
trap 'jobs -p | xargs -r kill; wait; rm -r "$work"' EXIT
export SFIT_FEED_TOKEN_FILE=$work/token

"$python" make_graph.py "$work/graph.npz"
sfit feed pack "$work/graph.npz" "$work/graph"
coproc { exec sfit feed serve "$work/graph" --listen 127.0.0.1:0 --json; }
read -r ready <&"${COPROC[0]}"
feed=$("$python" -c 'import json, sys; print(json.loads(sys.argv[1])["address"])' "$ready")

node=$(scontrol show hostnames | head -1)
export MASTER_ADDR=$(sinfo -h -n "$node" -o %o | head -1) MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))
srun --kill-on-bad-exit "$python" train.py "$feed"
