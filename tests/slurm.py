"""Runs the batch scripts of docs/clusters.md under a real SLURM: `python -m tests.slurm`, as root.

It needs Debian's slurm-wlm. The daemons get namespaces of their own, so they reach no network and
end with this program. Each script is cut down to one node with two ranks and no GPU.
"""

import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import stepwell as sw
from tests.helpers import ROOT, assert_same_bits
from tests.jobs.projects import JOB, project

STEPS, PATIENCE = 600, 400
CONFIGURATION = """
ClusterName=test
SlurmctldHost=localhost
AuthType=auth/none
CredType=cred/none
MpiDefault=none
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
StateSaveLocation={0}/state
SlurmdSpoolDir={0}/spool
SlurmctldPidFile={0}/slurmctld.pid
SlurmdPidFile={0}/slurmd.pid
NodeName=localhost CPUs=8
PartitionName=all Nodes=ALL Default=YES State=UP
"""
PACE = """

class Pace(sw.Hook):
    def after_step(self, session):
        import os, time

        if "SLURM_JOB_ID" in os.environ and "SLURM_RESTART_COUNT" not in os.environ:
            time.sleep(0.5)  # so that the time limit comes first
"""
SMALLER = {
    "--nodes=4": "--nodes=1",
    "--ntasks-per-node=8": "--ntasks-per-node=2",
    "--nproc-per-node 8": "--nproc-per-node 2",
    r" --gpus-per-node=8 --cpus-per-task=\d+": " --cpus-per-task=1",
    "OMP_NUM_THREADS=8": "OMP_NUM_THREADS=1",
    "--time=4:00:00": "--time=4:00",
}


def run(*command, **options):
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE, **options).stdout


def recipes():
    page = (ROOT / "docs" / "clusters.md").read_text()
    for script in re.findall(r"```sh\n(#!/bin/bash\n#SBATCH.*?)```", page, re.S):
        name = "torchrun" if "torchrun" in script else "srun"
        for old, new in (SMALLER | {"/shared/runs/first": name}).items():
            script = re.sub(old, new, script)
        yield name, script


def start_slurm(folder):
    socket.sethostname("localhost")
    run("ip", "link", "set", "lo", "up")
    run("ip", "address", "add", "192.0.2.1/32", "dev", "lo")  # or SLURM resolves no name at all
    (folder / "slurm.conf").write_text(CONFIGURATION.format(folder))
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    for daemon in ("slurmctld", "slurmd"):
        run(daemon, "-L", folder / f"{daemon}.log")


def finish(job):
    """Wait for the job to end, and return how often it was requeued."""
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        facts = dict(re.findall(r"(\w+)=(\S*)", run("scontrol", "show", "job", job)))
        if facts["JobState"] == "COMPLETED":
            return int(facts["Restarts"])
        assert facts["JobState"] in ("PENDING", "RUNNING", "COMPLETING", "REQUEUED"), facts
        if facts["Reason"] == "BeginTime":  # a requeued job would wait two minutes
            run("scontrol", "update", f"JobId={job}", "StartTime=now")
        time.sleep(1)
    raise TimeoutError(facts)


def check(folder):
    os.chdir(folder)
    project(folder, 'hooks = ["model:Pace"]\n' + JOB.replace("steps = 10", f"steps = {STEPS}"))
    with open("model.py", "a") as code:
        code.write(PACE)
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    start_slurm(folder)
    jobs = {
        name: run("sbatch", "--parsable", f"--output={name}.log", input=script).strip()
        for name, script in recipes()
    }
    calm = [sys.executable, "-m", "stepwell", "train", "job.toml", "--workers=2", "--dir=calm"]
    run(*calm, env=os.environ | {"OMP_NUM_THREADS": "1"}, stderr=subprocess.DEVNULL)
    for name, job in jobs.items():
        try:
            assert finish(job) == 1
        finally:
            print(log := Path(f"{name}.log").read_text())
        signal, step = re.findall(r"(SIG\w+): saved step (\d+)", log)[0]
        assert 0 < int(step) < STEPS
        assert re.search(rf"Resuming from .*step-0*{step}\b", log)
        assert_same_bits(dict(sw.load_checkpoint(name)), dict(sw.load_checkpoint("calm")))
        print(f"{name}: {signal} saved step {step}; requeued once; the same bits at step {STEPS}")


if __name__ == "__main__":
    if os.getpid() != 1:
        apart = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--fork", "--kill-child"]
        os.execvp("unshare", [*apart, sys.executable, "-m", "tests.slurm"])
    with tempfile.TemporaryDirectory() as scratch:
        check(Path(scratch))
