"""init_process_group: where the store listens, and scripts that overwrite our variables."""

import socket
import sys
from types import SimpleNamespace

import pytest

from distdebug.rank.c10d import rendezvous

JOIN = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.ones(1)
dist.all_reduce(total)
print("sum", total.item())
"""


def listeners(job):
    links = [link for process in job.processes() for link in process.net_connections("inet")]
    return {link.laddr for link in links if link.status == "LISTEN"}


def test_every_listener_is_on_loopback_even_at_the_scripts_own_address(plain, debug):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    own = (
        f"import socket; os.environ.update(MASTER_ADDR=socket.gethostname(), MASTER_PORT='{port}')"
    )
    job, _ = debug(plain(own + JOIN + "wait_for('never')"), env={"GLOO_SOCKET_IFNAME": "eth0"})
    job.expect("sum 2.0", 2)
    assert {address.ip for address in listeners(job)} == {"127.0.0.1"}
    assert port in {address.port for address in listeners(job)}


@pytest.mark.parametrize(
    ("change", "advice"),
    [
        ("RANK='0'", "set RANK to 0 on both rank 0 and rank 1"),
        ("WORLD_SIZE='8'", "set WORLD_SIZE to 8, but the job has 2"),
        ("MASTER_ADDR='192.0.2.1'", "set MASTER_ADDR to 192.0.2.1, which is not this machine"),
    ],
)
def test_values_that_cannot_work_are_named_instead_of_hanging(plain, run, change, advice):
    # Should the check ever let the address through, the stub keeps it from being dialled.
    guard = """
import torch.distributed
if os.environ["MASTER_ADDR"] != "127.0.0.1":
    sys.modules["torch.distributed.rendezvous"].TCPStore = None
"""
    job = run("-n", 2, plain(f"os.environ.update({change})" + guard + JOIN), code=1)
    assert advice in job.last_line


def test_values_that_can_work_are_left_alone(plain, run):
    assert (
        run("-n", 2, plain("os.environ['RANK'] = str(1 - rank)" + JOIN)).out.count("sum 2.0") == 2
    )


def test_variables_set_before_importing_torch_count(plain, run):
    script = plain("""
        os.environ["OMP_NUM_THREADS"] = "2"
        import torch
        print(torch.get_num_threads())
    """)
    assert run("-n", 1, script, env={"OMP_NUM_THREADS": "1"}).out == "[rank 0] 2\n"


def test_python_subclasses_of_torchs_classes_still_work(plain, run):
    script = plain("""
        import torch, torch.distributed as dist
        class Logged(dist.ProcessGroup):
            def getBackendName(self):
                return "logged"
            def barrier(self, *args):
                try:
                    return super().barrier(*args)
                except RuntimeError as error:
                    print(type(error).__name__)
        Logged(0, 1).barrier(torch._C._distributed_c10d.BarrierOptions())
    """)
    assert run("-n", 1, script).out == "[rank 0] RuntimeError\n"


@pytest.mark.full
def test_the_store_outlasts_rank_0s_script_and_a_second_group_gets_a_fresh_one(gloo, run):
    script = gloo("""
        dist.destroy_process_group()
        time.sleep(rank == 0)  # the others come back while the old store is still there
        dist.init_process_group("gloo")
        dist.barrier()
        time.sleep(3 * (rank == 2))  # rank 0 finishes meanwhile
        pair = dist.new_group([1, 2])
        if rank:
            dist.barrier(pair)
        dist.destroy_process_group()
        print("done")
    """)
    assert run("-n", 3, script).out.count("done") == 3


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a port be bound twice")
def test_a_client_waits_until_the_stores_host_listens(monkeypatch):
    with socket.socket() as host:
        host.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        host.bind(("127.0.0.1", 0))
        pauses = []

        def pause(seconds):
            pauses.append(seconds)
            if len(pauses) == 3:
                host.listen()

        monkeypatch.setattr(rendezvous, "time", SimpleNamespace(monotonic=lambda: 0, sleep=pause))
        rendezvous.wait_for_listener(host.getsockname()[1], 1)
    assert len(pauses) == 3
