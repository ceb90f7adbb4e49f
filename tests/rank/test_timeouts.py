"""A pause of any length kills nothing. Here time has to pass, so the scripts sleep."""

import re

from harness.backends import ABORT_AT_ONCE, EVERYWHERE_IN_CI, ON_NCCL
from harness.versions import needs_torch, version_of

EVERY_TIMEOUT = """
from datetime import timedelta
import torch, torch.distributed as dist
from torch.distributed import distributed_c10d as c10d, rpc
from torch.distributed.device_mesh import init_device_mesh

short = timedelta(seconds=0.05)
def late(name, who=1):
    print("passing", name)
    if rank == who:
        time.sleep(0.4)

class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 1
    def __getitem__(self, index):
        time.sleep(0.4)
        return index

x = torch.ones(1)
late("init")
dist.init_process_group("gloo", timeout=short)
late("collective"); dist.all_reduce(x)
late("recv"); dist.recv(x, 1) if rank == 0 else dist.send(x, 0)
late("new_group"); group = dist.new_group([0, 1], timeout=short)
late("subgroup"); dist.all_reduce(x, group=group)
late("monitored_barrier"); dist.monitored_barrier(timeout=short)
late("work"); dist.all_reduce(x, async_op=True).wait(short)
options = c10d.AllreduceOptions()
options.timeout = short
late("options"); group.allreduce([x], options).wait()
c10d._set_pg_timeout(short, group)
late("set_pg_timeout"); dist.all_reduce(x, group=group)
if "timeout" in dist.barrier.__wrapped__.__code__.co_varnames:
    late("barrier"); dist.barrier(timeout=short)
    late("overload"); group.allreduce(x, timeout=short).wait()
    # torch splits a plain "gloo" group once a device type, on the same keys, and that can hang.
    split = dist.new_group(backend="cpu:gloo").split_group([0, 1], timeout=short)
    late("split_group"); split.allreduce([x]).wait()

port = [None]
if rank == 0:
    store = dist.TCPStore("localhost", 0, 2, True, short, wait_for_workers=False)
    port = [store.port]
dist.broadcast_object_list(port)
if rank == 1:
    store = dist.TCPStore("localhost", port[0], 2, False, timeout=short)
files = dist.FileStore("file-store", 2)
files.set_timeout(short)
late("store.get"); store.set("a", "1") if rank else store.get("a")
late("store.wait"); store.set("b", "1") if rank else store.wait(["b"], short)
late("file store"); files.set("c", "1") if rank else files.get("c")
direct = dist.ProcessGroupGloo(dist.PrefixStore("direct", store), rank, 2, short)
late("direct backend"); direct.allreduce([x]).wait()
torch.multiprocessing.set_start_method("fork")
list(torch.utils.data.DataLoader(Slow(), num_workers=1, timeout=0.05))

mesh = init_device_mesh("cpu", (1, 2))
for made in (mesh.get_group(0), mesh.get_group(1), dist.new_group([0, 1])):
    print("days", made._get_backend(torch.device("cpu")).options._timeout.days)
print("monitor", os.environ["TORCH_NCCL_ENABLE_MONITORING"])

rpc.init_rpc(f"w{rank}", rank=rank, world_size=2,
             rpc_backend_options=rpc.TensorPipeRpcBackendOptions(rpc_timeout=0.05))
rpc.rpc_sync(f"w{1 - rank}", time.sleep, (0.4,))
rpc.rpc_sync(f"w{1 - rank}", time.sleep, (0.4,), timeout=0.05)
rpc.shutdown()
print("survived")
"""
SHORT_TIMEOUT = """
from datetime import timedelta
group = dist.new_group([0, 1])
connect(group)
dist.distributed_c10d._set_pg_timeout(timedelta(seconds=1), group)
x = torch.ones(1, device=device)
if rank == 1:
    import threading
    threading.Timer(2, print, ["waited past the timeout"]).start()
dist.all_reduce(x, group=group)  # @reduce
print("sum", x.item())
"""


def test_every_timeout_is_lifted(plain, run):
    job = run("-n", 2, plain(EVERY_TIMEOUT), env={"TORCH_NCCL_ENABLE_MONITORING": "1"})
    assert job.out.count("survived") == 2
    cases = set(re.findall(r'late\("(.+?)"\)', EVERY_TIMEOUT))
    if version_of("torch") < (2, 13):  # it may have no timeout on a barrier
        cases -= {"barrier", "overload", "split_group"}
    for rank in range(2):
        assert cases <= set(re.findall(rf"\[rank {rank}\] passing (.+)", job.out))
    assert re.findall(r"days (\d+)", job.out) == ["20"] * 6
    assert job.out.count("monitor 0") == 2


def test_the_barrier_after_init_and_detail_mode_wait_too(plain, run):
    script = plain("""
        from datetime import timedelta
        import torch, torch.distributed as dist
        dist.init_process_group("gloo", timeout=timedelta(seconds=0.05))
        time.sleep(0.5 * rank)
        dist.all_reduce(torch.ones(1))
        print("survived")
    """)
    env = {"TORCH_DISTRIBUTED_DEBUG": "DETAIL", "TORCH_DIST_INIT_BARRIER": "1"}
    assert run("-n", 2, script, env=env).out.count("survived") == 2


@EVERYWHERE_IN_CI
def test_a_real_pause_outlasts_the_scripts_timeout(distributed, debug):
    job, editor = debug(distributed(SHORT_TIMEOUT), "reduce")
    editor.stop(0)
    job.expect("waited past the timeout")
    editor.resume()
    assert job.wait() == 0
    assert job.out.count("sum 2.0") == 2


@needs_torch(2, 10, reason="ignores a timeout that is set later")
def test_keep_timeouts_lets_the_same_pause_kill_the_job(distributed, backend, debug):
    options = {"options": ["--keep-timeouts"], "env": ABORT_AT_ONCE}
    job, _ = debug(distributed(SHORT_TIMEOUT), "reduce", **options)
    assert job.wait() == (134 if backend.on_gpu else 1)
    assert re.search("rank 1 failed first: .*[Tt]imed out", job.last_line)


@ON_NCCL
def test_a_backend_that_the_script_makes_itself_has_its_timeout_lifted(distributed, run):
    script = distributed("""
        kind = type(dist.group.WORLD._get_backend(device))
        store = dist.PrefixStore("own", dist.distributed_c10d._get_default_store())
        print("days", kind(store, 0, 1, kind.Options()).options._timeout.days)
        bare = dist.ProcessGroupNCCL(dist.PrefixStore("bare", store), 0, 1)
        print("days", bare.options._timeout.days)
    """)
    assert re.findall(r"days (\d+)", run("-n", 1, script).out) == ["20", "20"]
