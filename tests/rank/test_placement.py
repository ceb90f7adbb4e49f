"""Which rank gets which GPU, --share-gpus and --cpu."""

import json
import os
from pathlib import Path

import pytest

import distdebug
from distdebug.host import gpus
from distdebug.rank.devices import sharing

from harness import Script
from harness.backends import ON_A_GPU, STAND_IN_ONLY
from harness.versions import needs_torch

FOR_CUDA = Script(Path(__file__).parents[1] / "gallery/for_cuda.py")
SHOW = 'print(os.environ["LOCAL_RANK"], repr(os.environ.get("CUDA_VISIBLE_DEVICES")))'


@pytest.fixture
def nvidia_smi(write):
    def nvidia_smi(commands):
        program = write(f"#!/bin/sh\n{commands}\n", name="bin/nvidia-smi").path
        program.chmod(0o755)
        return {"CUDA_VISIBLE_DEVICES": None, "PATH": f"{program.parent}:{os.environ['PATH']}"}

    return nvidia_smi


def test_gpus_are_picked_among_the_visible_ones(plain, run):
    script, env = plain(SHOW), {"CUDA_VISIBLE_DEVICES": "10,5,MIG-a/1,7"}
    job = run("--gpus", "7,MIG-a/1", script, env=env)
    assert sorted(job.out.splitlines()) == ["[rank 0] 0 '7,MIG-a/1'", "[rank 1] 1 '7,MIG-a/1'"]
    assert job.err == "distdebug: rank 0 on GPU 7, rank 1 on GPU MIG-a/1\n"
    refusal = run("--gpus", "5,1", script, env=env, code=2).last_line
    assert "--gpus 5,1 names GPU 1" in refusal and refusal.endswith("gives 10,5,MIG-a/1,7")


@pytest.mark.parametrize(
    ("options", "visible", "message"),
    [
        (["--gpus", "0"], "-1", "gives none"),
        (["--gpus", "5,5"], "5", "not a list of different GPUs"),
        (["--gpus", ""], "5", "not a list of different GPUs"),
        (["--share-gpus"], "", "use --cpu"),
        (["--cpu", "--share-gpus"], "0", "--cpu uses no GPU"),
    ],
)
def test_placements_that_cannot_work(plain, run, options, visible, message):
    assert (
        message
        in run(*options, plain(SHOW), env={"CUDA_VISIBLE_DEVICES": visible}, code=2).last_line
    )


def test_nvidia_smi_is_asked_when_no_list_is_set(plain, run, nvidia_smi):
    script = plain(SHOW)
    env = nvidia_smi('[ "$1" = -L ] && echo "GPU 0: H100 (UUID: GPU-ab)" || printf "0\\n1\\n"')
    job = run("-n", 3, script, env=env)
    assert "rank 1 on GPU 1, rank 2 on no GPU\ndistdebug: there are more ranks than GPUs" in job.err
    assert "[rank 2] 2 None" in job.out
    (rank,) = json.loads(run("--gpus", "GPU-ab", "--dry-run", "--json", script, env=env).out)[
        "ranks"
    ]
    assert (rank["gpu"], rank["env"]["CUDA_DEVICE_ORDER"]) == ("GPU-ab", "PCI_BUS_ID")
    assert "one GPU twice" in run("--gpus", "0,GPU-ab", script, env=env, code=2).last_line
    plan = json.loads(run("-n", 3, "--share-gpus", "--dry-run", "--json", script, env=env).out)
    assert [rank["gpu"] for rank in plan["ranks"]] == ["0", "1", "0"]


@pytest.mark.parametrize("options", [["-n", 2], pytest.param([], marks=pytest.mark.full)])
def test_a_stuck_nvidia_smi_does_not_stop_the_job(plain, run, nvidia_smi, options):
    job = run(*options, plain(SHOW), env=nvidia_smi("sleep 1000"))
    assert len(job.out.splitlines()) == 2
    assert ("warning: nvidia-smi gave no answer in 30 s" in job.err) == (not options)


@pytest.mark.parametrize(
    ("commands", "variables", "ranks", "message"),
    [
        ("sleep 4; seq 0 7", {}, 8, "waiting up to 30 s for nvidia-smi"),
        ("seq 0 2; echo GPU 3 is lost; exit 15", {}, 3, "nvidia-smi failed (GPU 3 is lost)"),
        ("printf 'no \\033[2J\\377driver' >&2; exit 9", {}, 2, "failed (no \\x1b[2J"),
        ("exit 9", {"HIP_VISIBLE_DEVICES": "4,5,6"}, 3, ""),
        ("exit 9", {"ROCR_VISIBLE_DEVICES": "GPU-ab,7,2,0"}, 4, ""),
    ],
)
def test_no_gpu_is_lost_in_silence(plain, run, nvidia_smi, commands, variables, ranks, message):
    job = run("--dry-run", "--json", plain(SHOW), env={**nvidia_smi(commands), **variables})
    assert len(json.loads(job.out)["ranks"]) == ranks
    assert message in job.err and job.err.count("\n") == bool(message)


def test_picking_gpus_on_rocm_sets_the_variable_that_counts_there(plain, run):
    env = {"CUDA_VISIBLE_DEVICES": None, "HIP_VISIBLE_DEVICES": "4,5,6"}
    job = run("--gpus", 5, plain("print(os.environ['HIP_VISIBLE_DEVICES'])"), env=env)
    assert job.out == "[rank 0] 5\n"


def test_amd_gpus_are_counted_from_their_driver(monkeypatch, write, tmp_path):
    for node, units in enumerate([0, 0, 1216, 1216, 1216]):
        write(f"cpu_cores_count 0\nsimd_count {units}\n", name=f"nodes/{node}/properties")
    monkeypatch.setattr(gpus, "_AMD_NODES", tmp_path / "nodes")
    monkeypatch.setattr(os, "environ", {"PATH": str(tmp_path)})
    monkeypatch.setenv("PATH", str(tmp_path))
    found = gpus.visible_gpus(pytest.fail)
    monkeypatch.undo()
    assert found == ["0", "1", "2"]


@ON_A_GPU
@STAND_IN_ONLY
def test_ranks_share_gpus_whichever_way_they_name_them(distributed, run):
    script = distributed("""
        name = f"cuda:{rank}"
        made = [
            torch.ones(1).to(name),
            torch.nn.Linear(1, 1).cuda(rank).weight,
            torch.cuda.default_generators[rank],
            torch.UntypedStorage(4, device=name),
            torch.cuda.FloatTensor(1, device=rank),
            torch.ones(1).type(torch.cuda.HalfTensor),
        ]
        assert isinstance(made[4], torch.cuda.FloatTensor)
        torch.set_default_tensor_type(torch.cuda.DoubleTensor)
        made.append(x := torch.ones(1))
        dist.all_reduce(x)
        print(*{thing.device.index for thing in made}, x.item(), os.environ.get("NCCL_NET"))
    """)
    job = run("-n", 5, "--share-gpus", script, env={"CUDA_VISIBLE_DEVICES": "0,1"})
    assert sorted(job.out.splitlines()) == [f"[rank {r}] {r % 2} 5.0 Socket" for r in range(5)]


def test_a_failure_for_lack_of_gpus_names_both_options(plain, run):
    script = plain('assert rank == 0, "CUDA error: invalid device ordinal"')
    lines = run("-n", 2, script, env={"CUDA_VISIBLE_DEVICES": "0"}, code=1).err.splitlines()
    assert "--share-gpus" in lines[-2] and "--cpu" in lines[-2]
    assert "--cpu" not in run("-n", 1, plain("device = 'cuda'; 1 / 0"), code=1).err


def test_ranks_on_one_gpu_are_told_to_choose_their_own(plain, run):
    script = plain('assert rank == 0, "Duplicate GPU detected"')
    hint = run("-n", 2, script, env={"CUDA_VISIBLE_DEVICES": "0,1"}, code=1).err.splitlines()[-2]
    assert "torch.cuda.set_device" in hint and "--share-gpus" in hint
    assert "needs more GPUs" not in hint


@pytest.mark.full
def test_device_numbers_wrap_round_on_fake_tensors(plain, run):
    script = plain("""
        import torch
        from torch._subclasses import FakeTensorMode
        with FakeTensorMode():
            made = [torch.empty(1, device=d) for d in (f"cuda:{rank}", torch.device("cuda", rank))]
        indices = {tensor.device.index for tensor in made}
        indices.add(torch._C._nn._parse_to(f"cuda:{rank}")[0].index)
        indices.add(torch.cuda._get_device_index(rank))
        host = os.environ["NCCL_HOSTID"]
        print(os.environ["LOCAL_RANK"], *indices, torch.cuda.device_count(), host)
    """)
    job = run("-n", 3, "--share-gpus", script, env={"CUDA_VISIBLE_DEVICES": "4,6"})
    rows = [line.split()[2:] for line in sorted(job.out.splitlines())]
    assert [row[:3] for row in rows] == [["0", "0", "3"], ["1", "1", "3"], ["2", "0", "3"]]
    assert len({row[3] for row in rows}) == 3
    assert "ranks 0,2 on GPU 4, rank 1 on GPU 6" in job.err and "cannot" not in job.err


@pytest.mark.parametrize(
    ("version", "size", "variable"),
    [
        ((2, 29), 2, "NCCL_HOSTID"),
        ((2, 30), 2, "NCCL_MULTI_RANK_GPU_ENABLE"),
        ((2, 30), 4, "NCCL_HOSTID"),
    ],
)
def test_nccls_own_switch_is_used_where_it_is_meant_to_work(version, size, variable):
    assert variable in sharing.nccl_variables(version, gpus=1, rank=0, size=size)


@pytest.mark.parametrize(
    ("listed", "visible"), [("0,0", []), ("NoDevFiles", []), ("2,x,1", ["2"]), ("1,-1,0", ["1"])]
)
def test_visible_devices_are_read_as_cuda_reads_them(monkeypatch, listed, visible):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
    assert gpus.listed_gpus() == visible


@needs_torch(2, 6, reason="has no public fully_shard")
@pytest.mark.full
def test_a_cuda_script_matches_its_reference_on_the_cpu(run):
    job = run("-n", 2, "--cpu", FOR_CUDA)
    assert job.out.count("passed") == 2 * 10
    assert job.err.count("distdebug: ") == job.err.count("are emulated") == 1


@pytest.mark.full
@needs_torch(2, 6, reason="has no public fully_shard")
def test_emulation_under_the_debugger(launch, connect):
    job = launch("-n", 2, "--cpu", "--debug-rank", 1, "--port", 0, FOR_CUDA)
    editor = connect(job.port).attach(FOR_CUDA, "backward")
    thread = editor.event("stopped")["threadId"]
    (frame, *_) = editor.request("stackTrace", threadId=thread)["stackFrames"]
    expression = "(gradient.cuda(1) * 3).item(), torch.ones(1, device=1).device"
    answer = editor.request("evaluate", expression=expression, frameId=frame["id"], context="repl")
    assert answer["result"] == "(3.0, device(type='cuda', index=1))"
    editor.vanish()
    assert job.wait() == 0
    assert job.out.count("passed") == 2 * 10


@pytest.mark.full
@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("torch.cuda.CUDAGraph()", "cannot emulate a CUDA graph"),
        ("load_inline('k', '', '__global__ void k() {}')", "cannot emulate a custom CUDA kernel"),
        ("kernel(torch.ones(1).cuda())", "Custom kernels"),
    ],
)
def test_what_cannot_be_emulated_says_so(write, run, code, cause):
    script = write(f"""
        import torch
        from torch.utils.cpp_extension import load_inline
        @torch.library.custom_op("test::kernel", mutates_args=(), device_types="cuda")
        def kernel(x: torch.Tensor) -> torch.Tensor:
            return x.clone()
        {code}
    """)
    assert cause in "".join(run("-n", 1, "--cpu", script, code=1).err.splitlines()[-2:])


MPI = "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_LOCAL_RANK=0 OMPI_COMM_WORLD_SIZE=4"
SLURM = "SLURM_PROCID=5 SLURM_LOCALID=1 SLURM_NTASKS=8"


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", (0, 0, 1)),
        ("RANK=x", (0, 0, 1)),
        (f"RANK=3 LOCAL_RANK=3 WORLD_SIZE=4 {SLURM}", (3, 3, 4)),
        (SLURM, (5, 1, 8)),
        (f"{SLURM} ENVIRONMENT=BATCH", (0, 0, 1)),
        (f"{SLURM} ENVIRONMENT=BATCH SLURM_STEP_ID=0", (5, 1, 8)),
        (f"{MPI} {SLURM}", (2, 0, 4)),
        ("PMI_RANK=3 MPI_LOCALRANKID=1 PMI_SIZE=4", (3, 1, 4)),
        ("LOCAL_RANK=1 WORLD_SIZE=2 NODE_RANK=0", (1, 1, 2)),
        ("LOCAL_RANK=1 WORLD_SIZE=2 SLURM_PROCID=0 SLURM_NTASKS=1", (1, 1, 2)),
        ("LOCAL_RANK=1 WORLD_SIZE=8 NODE_RANK=1 CUDA_VISIBLE_DEVICES=0,1,2,3", (5, 1, 8)),
    ],
)
def test_the_rank_helpers_under_each_launcher(monkeypatch, variables, expected):
    monkeypatch.setattr(os, "environ", dict(pair.split("=") for pair in variables.split()))
    found = (distdebug.get_rank(), distdebug.get_local_rank(), distdebug.get_world_size())
    monkeypatch.undo()
    assert found == expected
