#!/bin/bash
# Stands in for the commands of SLURM, PBS, SGE and LSF, through links with their names. It answers as FAKE_KIND does.
# The folder FAKE_QUEUE holds, for each job, ID.sh and a file ID.state with waiting, running or gone. With a file
# `run` there, jobs really run. With `refuse` or `down`, submitting or listing fails.
cd "$FAKE_QUEUE" || exit
program=${0##*/}
echo "$program $*" >>calls

case $program in
sbatch | qsub | bsub)
    if [ -e refuse ]; then
        echo "No such queue. Job not submitted." >&2
        exit 255
    fi
    id=$((101 + $(ls | grep -c '\.sh$')))
    cat "$@" >$id.sh
    echo waiting >$id.state
    if [ -e run ]; then
        echo running >$id.state
        (setsid bash -c "echo \$\$ >$id.pid; exec bash $id.sh" >"logs/seamfree.o$id" 2>&1; echo gone >$id.state) \
            </dev/null >/dev/null 2>&1 &
    fi
    case $FAKE_KIND in
    slurm) echo "Submitted batch job $id" ;;
    pbs) echo "$id.server1" ;;
    sge) echo "Your job $id (\"seamfree\") has been submitted" ;;
    lsf) printf 'Memory reservation is (MB): 4096\nJob <%s> is submitted to queue <normal>.\n' $id ;;
    esac
    ;;
scancel | qdel | bkill)
    for id in "${@%%.*}"; do
        [ "$(cat "$id.state")" = running ] && [ -e "$id.pid" ] && kill -KILL -- "-$(cat "$id.pid")"
        echo gone >"$id.state"
    done
    ;;
squeue | qstat | bjobs)
    if [ -e down ]; then
        echo "cannot connect to the server" >&2
        exit 1
    fi
    status=0
    case $FAKE_KIND in
    pbs) printf 'Job id  Name  User  Time Use S Queue\n------  ----  ----  -------- - -----\n' ;;
    sge) printf 'job-ID  prior  name  user  state submit/start at  queue  slots\n------\n' ;;
    lsf) echo "JOBID USER STAT QUEUE FROM_HOST EXEC_HOST JOB_NAME SUBMIT_TIME" ;;
    esac
    for file in *.state; do
        id=${file%.state}
        case $FAKE_KIND-$(cat "$file") in
        slurm-waiting) echo "$id PENDING" ;;
        slurm-running) echo "$id RUNNING" ;;
        slurm-preempted) echo "$id PREEMPTED" ;;
        slurm-gone) echo "$id FAILED" ;;
        pbs-waiting) echo "$id.server1  seamfree  ann  0 Q workq" ;;
        pbs-running) echo "$id.server1  seamfree  ann  00:00:07 R workq" ;;
        pbs-gone) echo "qstat: $id.server1 Job has finished, use -x or -H" >&2; status=35 ;;
        sge-waiting) echo "  $id 0.00000 seamfree ann qw 01/02/2026 10:00:00  1" ;;
        sge-running) echo "  $id 0.55500 seamfree ann r 01/02/2026 10:00:00 all.q@n1 1" ;;
        sge-error) echo "  $id 0.55500 seamfree ann Eqw 01/02/2026 10:00:00  1" ;;
        lsf-waiting) echo "$id ann PEND normal login  seamfree Jan  2 10:00" ;;
        lsf-running) echo "$id ann RUN normal login n1 seamfree Jan  2 10:00" ;;
        lsf-gone) echo "$id ann EXIT normal login n1 seamfree Jan  2 10:00" ;;
        esac
    done
    exit $status
    ;;
esac
