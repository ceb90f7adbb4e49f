"""The shards of Megatron and of DeepSpeed's ZeRO-3, and steps inside transformers."""

import pytest

from harness.backends import FORK
from harness.job import FRAMEWORKS

pytestmark = pytest.mark.full

COMMON = ["--python", FRAMEWORKS / "common/bin/python"]


def test_megatron(gloo, debug):
    script = gloo("""
        from megatron.core import ModelParallelConfig, parallel_state
        from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
        parallel_state.initialize_model_parallel(2)
        def count(weight):
            weight.copy_(torch.arange(32.0).reshape(weight.shape))
        config = ModelParallelConfig(tensor_model_parallel_size=2, use_cpu_initialization=True)
        given = {"config": config, "init_method": count, "bias": True, "skip_bias_add": False}
        model = torch.nn.Sequential(
            ColumnParallelLinear(4, 8, stride=2, **given),
            RowParallelLinear(8, 4, input_is_parallel=True, **given),
        )
        group = parallel_state.get_data_parallel_group()
        dist.barrier()  # @look
    """)
    job, editor = debug(script, "look", n=4, ranks="all", options=[*COMMON, "--cpu", *FORK])
    editor.stops(range(4))
    assert editor.names()[2] == "rank 2 (dp=1 tp=0)"
    assert editor.evaluate(2, "group").endswith("mesh dimension dp, Megatron's data_parallel_group")
    for layer in (0, 1):
        editor.evaluate(2, f"gather model[{layer}].weight")
        assert editor.evaluate(2, "_.flatten().tolist() == list(range(32))") == "True"
    assert "[2:4+6:8, 0:4]  shape [4, 4]  rank 3" in editor.evaluate(2, "layout model[0].weight")
    assert editor.evaluate(0, "compare model") == "same on ranks 0-3: 1 equal, 3 sharded"
    editor.evaluate(3, "model[1].weight.data[0, 0].add_(1)")
    assert (
        "model.1.weight differs between rank 1 and rank 3: largest difference 1 at [0, 4]"
    ) in editor.evaluate(0, "compare model")
    editor.resume()
    assert job.wait() == 0
    assert "distdebug: warning" not in job.err


def test_diff_copies_megatrons_weights_by_their_marks(gloo, start, tmp_path):
    script = gloo("""
        from megatron.core import ModelParallelConfig, parallel_state
        from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
        from safetensors.torch import load_file
        parallel_state.initialize_model_parallel(size := dist.get_world_size())
        config = ModelParallelConfig(tensor_model_parallel_size=size, use_cpu_initialization=True)
        torch.manual_seed(size)
        given = {"config": config, "init_method": torch.nn.init.normal_, "skip_bias_add": False}
        class Gated(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.up = ColumnParallelLinear(4, 16, stride=2, bias=False, **given)
                self.down = RowParallelLinear(8, 4, input_is_parallel=True, bias=True, **given)
            def forward(self, x):
                gate, value = self.up(x)[0].chunk(2, -1)
                return self.down(gate.tanh() * value)[0]
        model = Gated()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        model(torch.arange(24.0).view(3, 2, 4) / 9).square().mean().backward()
        for weight in model.parameters():  # as Megatron's own DDP leaves them
            weight.main_grad, weight.grad = weight.grad * float(sys.argv[1]) ** (size - 1), None
        optimizer.step()
        print("loaded", len(load_file(f"kept/job/rank{rank}.0.safetensors")))
    """)
    options = ["-n", 2, *COMMON, "--cpu", *FORK, "--same-weights", "--keep", "kept"]
    job = start("diff", *options, script, 2)
    assert job.wait() == 1 and "at step 0, in the gradient of up.weight and 2 more" in job.out
    assert "The gradient is 2 times the reference's" in job.out and "] loaded " in job.err


def test_zero3_and_steps_inside_transformers(write, debug):
    script = write("""
        import deepspeed, torch, transformers
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would run a compiler
        deepspeed.init_distributed()
        torch.manual_seed(0)
        sizes = dict(hidden_size=6, intermediate_size=7, num_attention_heads=3, vocab_size=5)
        model = transformers.LlamaModel(transformers.LlamaConfig(num_hidden_layers=2, **sizes))
        model.odd = torch.nn.Linear(3, 3)  # ZeRO-3 pads its 9 weights
        before = {name: p.detach().clone() for name, p in model.named_parameters()}
        zero = {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 1000}
        config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero}
        optimizer = torch.optim.Adam(model.parameters())
        engine, *rest = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        engine(torch.tensor([[1, 2]]))  # @call
    """)
    options = [*COMMON, "--debug-package", "transformers"]
    job, editor = debug(script, "call", ranks="all", options=options)
    editor.stops([0, 1])
    assert editor.evaluate(0, "compare model.layers").startswith("nothing compared on ranks 0-1")
    assert "float32[3, 3]" in (shown := editor.evaluate(1, "model.odd.weight"))
    assert "flattened by ZeRO-3; this rank holds [5:9]" in shown
    editor.evaluate(0, "gather model.odd.weight")
    assert editor.evaluate(0, "torch.equal(_, before['odd.weight'])") == "True"

    editor.step(0, "stepIn")
    assert editor.stack(0)[0]["name"] == "forward [LlamaModel, forward, step 0, call 1]"
    editor.evaluate(0, "break layers.1.post_attention_layernorm")
    editor.resume()
    editor.stops([0, 1])
    assert [frame["name"].partition(",")[0] for frame in editor.stack(0)] == [
        "forward [layers.1.post_attention_layernorm",
        "forward [layers.1]",
        "forward [LlamaModel]",
        "<module>",
    ]
    assert "gathered now by ZeRO-3; this rank's copy" in editor.evaluate(0, "self.weight")
    assert editor.evaluate(0, "compare self") == "same on ranks 0-1: 1 equal"
    editor.vanish()
    assert job.wait() == 0
    assert "distdebug: warning" not in job.err
