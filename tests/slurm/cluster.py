"""A private SLURM cluster of two nodes, from Debian's packages, in a network namespace that has only loopback."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from tests.finetune.jobs import wait_until

PACKAGES = {"slurmctld": "slurmctld", "slurmd": "slurmd", "sbatch": "slurm-client", "munged": "munge", "ip": "iproute2"}
PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin:/sbin"

CONFIG = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.sock,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
MessageTimeout=60
ReturnToService=2
GresTypes=gpu,npu
NodeName=n1 NodeHostname=localhost NodeAddr=127.0.0.1 Port=6821 CPUs=64 RealMemory=4000 Gres=gpu:8,npu:8
NodeName=n2 NodeHostname=localhost NodeAddr=127.0.0.1 Port=6822 CPUs=64 RealMemory=4000 Gres=gpu:8,npu:8
PartitionName=test Nodes=n[1-2] Default=YES State=UP
"""


def missing_packages():
    return [package for program, package in PACKAGES.items() if not shutil.which(program, path=PATH)]


class Cluster:
    def __init__(self, folder):
        self.folder, self.daemons = folder, []
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM", "SBATCH"))}
        self.env = inherited | {"PATH": PATH, "SLURM_CONF": str(folder / "slurm.conf")}
        self.env.update(DS_ACCELERATOR="cpu", CUDA_VISIBLE_DEVICES="")
        # The daemons listen on all addresses, whatever NodeAddr says. This process holds a namespace for them.
        # slurmd's name lookup fails unless it has a second address.
        prepare = "ip link set lo up && ip addr add 127.0.0.2/8 dev lo && echo ready && exec cat"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.holder = subprocess.Popen(["unshare", "--net", "sh", "-c", prepare], env=self.env, **pipes)
        assert self.holder.stdout.readline() == b"ready\n", "cannot make a network namespace"
        self.enter = ["nsenter", f"--net=/proc/{self.holder.pid}/ns/net"]

    def start(self):
        folder = self.folder
        (folder / "slurm.conf").write_text(CONFIG.format(folder=folder))
        # With this flag SLURM leaves CUDA_VISIBLE_DEVICES empty, so a machine's real GPUs stay out of it.
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-7] Flags=amd_gpu_env\nName=npu Count=8\n")
        for index in range(8):
            (folder / f"gpu{index}").touch()
        self.run("mungekey", "--create", f"--keyfile={folder}/munge.key")
        files = {"socket": "sock", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        self._spawn("munged", "--foreground", "--force", *(f"--{k}={folder}/munge.{v}" for k, v in files.items()))
        wait_until((folder / "munge.sock").exists, self.log)
        self._spawn("slurmctld", "-D", "-c")
        for node in ("n1", "n2"):
            self._spawn("slurmd", "-D", "-N", node)
        wait_until(self._idle, self.log)

    def stop(self):
        if len(self.daemons) == 4:
            self.run("scancel", "--partition=test", "--full", "--signal=KILL", check=False)
            wait_until(lambda: not self.run("squeue", "--noheader", "--states=R,CG", check=False), self.log)
        for process in [*reversed(self.daemons), self.holder]:
            process.kill()
            process.wait()

    def run(self, *command, check=True, **options):
        words = [*self.enter, *map(str, command)]
        done = subprocess.run(words, env=self.env, capture_output=True, text=True, **options)
        assert done.returncode == 0 or not check, f"{command}:\n{done.stdout}{done.stderr}"
        return done.stdout

    def submit(self, folder, *words):
        return Job(self, folder, self.run("sbatch", "--parsable", *words, cwd=folder).strip())

    def log(self):
        return (self.folder / "daemons.log").read_text()

    def _idle(self):
        assert all(daemon.poll() is None for daemon in self.daemons), self.log()
        return self.run("sinfo", "--noheader", "--Node", "--format=%t", check=False).split() == ["idle", "idle"]

    def _spawn(self, *command):
        with (self.folder / "daemons.log").open("a") as log:
            self.daemons.append(subprocess.Popen([*self.enter, *command], env=self.env, stdout=log, stderr=log))


class Job:
    def __init__(self, cluster, folder, number):
        self.cluster, self.number, self.output = cluster, number, folder / f"slurm-{number}.out"

    def __getitem__(self, field):
        return re.search(rf"\b{field}=(\S+)", self.cluster.run("scontrol", "show", "job", self.number))[1]

    def log(self):
        return self.output.read_text() if self.output.exists() else ""

    def wait(self, text=None):
        """Until the job has ended or, if given, has printed `text`."""
        ended = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL")
        wait_until(lambda: (text and text in self.log()) or self["JobState"] in ended, self.log, pause=0.5)
        assert text is None or text in self.log(), self.log()
