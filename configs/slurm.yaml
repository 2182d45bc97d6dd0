# Run from a login node, with the workers in SLURM jobs:
#
#     python -m pipeline run configs/slurm.yaml --input 'slides/*.svs' --dry-run    # prints the job script
#     python -m pipeline run configs/slurm.yaml --input 'slides/*.svs'
#
# The input, the output, the logs and this Python environment must be on a filesystem that the nodes share.
# docs/clusters.md has the other kinds of cluster.

input:
  path: sample:slide

meanshift:

output:
  path: out/slurm

cluster:
  kind: slurm
  jobs: 2              # each runs on one node; work starts when the first one runs
  gpus: 1              # for each job, as are the next three
  cores: 8
  memory: 16GB
  walltime: "01:00:00" # a job that reaches it is replaced
  queue: null          # the partition
  account: null
  interface: null      # a network that all nodes share, such as ib0
  prologue: []         # shell lines before the workers start, such as module load cuda
  directives: []       # more #SBATCH lines, such as --constraint=h100
  skip_directives: []  # lines to leave out, such as --mem
  logs: seamfree-logs
