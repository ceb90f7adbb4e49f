"""Destroying a gloo group while one of gloo's threads still needs the GIL."""

import pytest

ENDINGS = {
    "every group": "dist.destroy_process_group()",
    "the default group by name": "dist.destroy_process_group(dist.group.WORLD)",
    "a group that the script frees later": "dist.destroy_process_group(pair); del pair",
}


@pytest.mark.parametrize("ending", ENDINGS.values(), ids=ENDINGS)
@pytest.mark.full
def test_a_rank_does_not_hang_when_gloo_is_left_to_free_a_tensor(write, run, ending):
    """Plain torch 2.4 and 2.7 hang here, so `scripts/matrix oldest` is what tests the remedy."""
    script = write(f"""
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        pair = dist.new_group() if {"pair" in ending} else None
        dist.barrier(pair)
        store = dist.distributed_c10d._get_default_store()
        if dist.get_rank() == 1:
            store.wait(["started"])
        # The tensor is large, so that rank 0 goes on while it is reduced. Only gloo holds it.
        dist.all_reduce(torch.ones(1 << 22), group=pair, async_op=dist.get_rank() == 0)
        store.set("started", "")
        {ending}
        print("destroyed")
    """)
    assert run("-n", 2, script).out.count("destroyed") == 2
