"""`sp-train doctor`, on real ranks."""

import contextlib
import io
import re
import subprocess
import sys
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from sp_train.cli import doctor, main
from sp_train.compat import versions
from sp_train.kernels import timing
from sp_train.kernels.select import KERNELS
from tests.kernels.test_select import IgnoresTheWindow
from tests.support.npu import emulated_npu, fetch_wheel
from tests.support.ranks import free_port

SMALL = ["doctor", "--head-dim", "8", "--megabytes", "0.01"]


def run_doctor(*words):
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed), patch.dict(timing.TOKENS, cpu=16):
        return main([*SMALL, *words]), printed.getvalue()


def run_with_a_newer_transformers_needed():
    with patch.dict(versions.OLDEST, transformers="99.0"):
        return run_doctor()


def test_a_library_that_is_too_old_fails_with_the_release_that_is_needed(ranks):
    ((status, printed),) = ranks(1, run_with_a_newer_transformers_needed)
    assert status == 1 and 'pip install --upgrade "transformers>=99.0"' in printed and "FAILED: releases" in printed


def run_with_faults_on_rank_1():
    all_reduce, version = dist.all_reduce, doctor._version

    def lossy_all_reduce(tensor, **options):
        all_reduce(tensor, **options)
        if tensor.dtype == torch.bfloat16:
            tensor[-1] = 0

    with contextlib.ExitStack() as stack:
        stack.enter_context(patch.object(dist, "broadcast", side_effect=RuntimeError("no such type")))
        if dist.get_rank() == 1:
            stack.enter_context(patch.dict(KERNELS, torch_cpu=IgnoresTheWindow()))
            stack.enter_context(patch.object(dist, "all_reduce", lossy_all_reduce))
            stack.enter_context(patch.object(doctor, "_version", lambda x: "0.1" if x == "torch" else version(x)))
        return run_doctor("--dtype", "bf16")


def run_on_the_emulator():
    with emulated_npu():
        return run_doctor("--dtype", "bf16")


@pytest.mark.slow
def test_under_a_real_launcher():
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    job = subprocess.run([*launcher, "-m", "sp_train", *SMALL], capture_output=True, text=True)
    assert job.returncode == 0, job.stderr
    assert job.stdout.count("All checks passed.") == 1
    assert re.search(rf"torch +{re.escape(torch.__version__.partition('+')[0])}", job.stdout)
    assert re.search(r"ranks +2 on 1 node", job.stdout)
    assert job.stdout.count("forward and backward within") == 4
    assert job.stdout.count("GB/s") == 8


@pytest.mark.parametrize(
    ("world", "words"),
    [(2, []), pytest.param(4, ["--size", "2", "--dtype", "fp16"], marks=pytest.mark.slow)],
)
def test_a_sound_job_passes(ranks, world, words):
    (code, report), *others = ranks(world, run_doctor, *words)
    assert code == 0, report
    assert re.search(r"torch_cpu +[\d.]+ ms\n +reference +[\d.]+ ms\n", report)
    assert re.search(r"chosen +torch_cpu", report)
    assert re.search(r"GLOO_SOCKET_IFNAME +lo\n +host broadcast +ok", report)
    assert all(code == 0 and "Versions" not in printed for code, printed in others)


@pytest.mark.slow
def test_faults_are_traced_to_their_rank_and_fail_all(ranks):
    results = ranks(3, run_with_faults_on_rank_1)
    assert [code for code, _ in results] == [1, 1, 1]
    report = results[0][1]
    assert re.search(r"torch +0\.1 \(rank 1\)", report)
    assert re.search(r"chosen +ok \(ranks 0, 2\)\n +chosen +FAILED: .*out \(window\) is off .* \(rank 1\)", report)
    assert re.search(r"all-reduce +FAILED: .*wrong values \(rank 1\)", report)
    assert re.search(r"broadcast +FAILED: RuntimeError: no such type\n", report)
    assert "FAILED: chosen, all-reduce, broadcast\n" in report


@pytest.mark.parametrize(
    ("words", "message"), [(["--size", "3"], "Use one of 1, 2"), (["--kernel", "flash2"], "needs CUDA tensors")]
)
def test_settings_that_cannot_work(ranks, words, message):
    results = ranks(2, run_doctor, *words)
    assert [code for code, _ in results] == [1, 1]
    assert message in results[0][1]


@pytest.mark.ascend
def test_on_the_ascend_kernel(ranks):
    fetch_wheel()
    code, report = ranks(2, run_on_the_emulator)[0]
    assert code == 0, report
    assert re.search(r"chosen +ascend", report)
