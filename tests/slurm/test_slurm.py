"""The shipped batch scripts and the three launchers, on two nodes."""

import json
import os
import re
import signal
import sys
from pathlib import Path

import psutil
import pytest

from tests.finetune.jobs import wait_until
from tests.finetune.lesson import Lesson, checkpoints

pytestmark = pytest.mark.slurm
ROOT = Path(__file__).parents[2]
TWO_NODES = ["--nodes=2", "--ntasks-per-node=1", "--cpus-per-task=1"]
# The run takes a second or two. So that the warning finds it under way, rank 0 waits for it before its first save.
HOLD = """
import os, signal, sys, time

def hold(event, arguments):
    if event == "os.mkdir" and str(arguments[0]).endswith("checkpoint-2"):
        while not signal.getsignal(signal.SIGUSR1).__self__.signal_number():
            time.sleep(0.1)

if os.environ.get("SLURM_PROCID") == "0" and "SLURM_RESTART_COUNT" not in os.environ:
    sys.addaudithook(hold)
"""


@pytest.fixture
def folder(cluster, tmp_path):
    """Where jobs are submitted from: not the checkout, and with a space in its name."""
    cluster.env.update(PYTHONPATH=str(ROOT), VENV=sys.prefix)
    (tmp_path / "my project").mkdir()
    return tmp_path / "my project"


def ranks_of(cluster):
    """The processes of the running job, by rank."""
    found = {}
    for process in psutil.process_iter(["environ", "cmdline", "name"]):
        env = process.info["environ"] or {}
        if (
            env.get("SLURM_CONF") == cluster.env["SLURM_CONF"]
            and "SLURM_STEP_ID" in env
            and "python" in process.info["name"]
        ):
            found[int(env["SLURM_PROCID"])] = process
    return found


def test_a_job_saves_at_the_warning_requeues_and_ends_as_an_unbroken_run(cluster, folder):
    lesson = Lesson(folder)
    (folder / "sitecustomize.py").write_text(HOLD)
    cluster.env["PYTHONPATH"] += f":{folder}"
    words = ["--output", "my output", "--overwrite"]
    job = cluster.submit(folder, *TWO_NODES, ROOT / "scripts/slurm/gpu.sbatch", lesson.recipe, *words)
    job.wait("step 1/6")
    cluster.run("scancel", "--batch", "--signal=USR1", job.number)  # what --signal=B:USR1 does near the limit
    job.wait()

    assert (job["JobState"], job["Restarts"]) == ("COMPLETED", "1"), job.log()
    assert "Stopped by SIGUSR1" in job.log() and "1 group(s) of 2 rank(s)" in job.log()
    assert re.findall(r"step (\d)/6", job.log()) == list("123456")
    lesson.check(folder / "my output")


def test_a_killed_rank_fails_the_job_and_leaves_no_process(cluster, folder):
    lesson = Lesson(folder)
    words = ["--output", "out", "--deepspeed", ROOT / "configs/ascend-zero3.json", "--max-steps", "99999"]
    job = cluster.submit(folder, *TWO_NODES, ROOT / "scripts/slurm/ascend.sbatch", lesson.recipe, *words)
    job.wait("step 3/")
    os.kill(ranks_of(cluster)[1].pid, signal.SIGKILL)
    job.wait()
    assert (job["JobState"], job["Restarts"]) == ("FAILED", "0") and job["ExitCode"] != "0:0"
    wait_until(lambda: not ranks_of(cluster), job.log)
    assert checkpoints(folder / "out")


ROLL_CALL = "tests.slurm.roll_call"
LAUNCHERS = {  # tasks on each node, and their command
    "srun": (2, f"python -m {ROLL_CALL}"),
    "torchrun": (1, f"torchrun --nnodes 2 --nproc-per-node 2 --node-rank $SLURM_NODEID -m {ROLL_CALL}"),
    "deepspeed": (
        1,
        f"deepspeed --no_ssh -H hosts --node_rank $SLURM_NODEID --master_addr 127.0.0.1 --module {ROLL_CALL}",
    ),
}


@pytest.mark.parametrize(("tasks", "command"), LAUNCHERS.values(), ids=LAUNCHERS)
def test_ranks_find_each_other_and_groups_stay_inside_a_node(cluster, folder, tasks, command):
    (folder / "hosts").write_text("n1 slots=2\nn2 slots=2\n")  # the deepspeed launcher counts nodes by it
    job = cluster.submit(folder, "--nodes=2", f"--ntasks-per-node={tasks}", "--wrap", f"srun bash -c '{command}'")
    job.wait()
    assert job["JobState"] == "COMPLETED", job.log()
    assert json.loads(re.search("roll call: (.*)", job.log())[1]) == {
        "ranks": [[rank, rank % 2, 2, [rank // 2] * 2] for rank in range(4)],
        "nodes": [0, 0, 1, 1],
    }


@pytest.mark.parametrize("script", ["gpu.sbatch", "ascend.sbatch"])
def test_the_scripts_are_accepted_as_they_are_and_differ_in_site_settings_only(cluster, script):
    path = ROOT / "scripts/slurm" / script
    cluster.run("sbatch", "--test-only", path, "recipe.yaml")
    site, rest = path.read_text().split("End of site settings")
    assert "\n#SBATCH --signal=B:USR1@" in site
    assert rest == (ROOT / "scripts/slurm/gpu.sbatch").read_text().split("End of site settings")[1]
