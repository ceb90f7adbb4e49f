"""Module paths through wrappers, and the calls that a stack shows."""

import functools
import sys

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from distdebug.rank.core import frames
from distdebug.rank.modules import paths, position, stack


class Probe(nn.Module):
    """Notes where its forward finds itself."""

    def forward(self, x):
        here = list(frames.outward(sys._getframe()))
        calls = stack.calls(here)
        self.position = position.of_stack(here, calls, is_stopped=True)
        hidden = stack.wrapper_depths(here, calls)
        self.shown = [
            f.f_code.co_name for n, f in enumerate(here[: calls[0].entry]) if n not in hidden
        ]
        return x


class Holder(nn.Module):
    def __init__(self, **modules):
        super().__init__()
        for name, module in modules.items():
            setattr(self, name, module)


@pytest.mark.parametrize(
    "wrap",
    [nn.Identity(), nn.DataParallel, checkpoint_wrapper, torch._dynamo.run],
    ids=["none", "DataParallel", "checkpoint", "compile"],
)
def test_a_path_runs_from_the_outermost_holder_and_leaves_out_wrappers(wrap):
    probe = Probe()
    blocks = nn.ModuleList([nn.ReLU(), wrap(nn.Sequential(wrap(probe)))])
    never_called = wrap(Holder(module=Holder(blocks=blocks)))
    blocks[1](torch.ones(1))
    assert probe.position[:3] == ("module.blocks.1.0", "Holder", "forward")
    assert probe.shown == ["forward", "forward"]
    assert str(position.name_of(never_called)) == "Holder"


def test_a_shared_module_is_named_in_the_model_that_runs():
    probe = Probe()
    larger, running = Holder(a=probe, b=nn.ReLU(), c=nn.ReLU()), nn.Sequential(probe, probe)
    running(1)
    assert probe.position[:2] == ("0", "Sequential")
    assert position.name_of(probe) == (type(larger).__name__, "a")


def test_a_forward_that_is_called_directly_has_its_module_but_no_call():
    model = Holder(probe=Probe().eval())
    model.probe.forward(1)
    assert (model.probe.position.module, model.probe.position.call) == ("probe", None)
    assert model.probe.position.is_eval


@pytest.mark.parametrize("copy_name", [functools.wraps, lambda _: lambda function: function])
def test_the_forward_is_found_inside_decorators(copy_name):
    def decorated(function):
        return copy_name(function)(lambda *args: function(*args))

    probe = Probe()
    probe.forward = decorated(decorated(probe.forward))
    probe(1)
    assert stack.forward_code(probe) is Probe.forward.__code__
    assert probe.shown == ["forward"]
    assert stack.forward_code(nn.ModuleList()) is None


def test_parameters_of_two_models_get_different_names():
    first, second = Holder(odd_name=nn.Linear(1, 1)), Holder(odd_name=nn.Linear(1, 1))
    names = paths.parameter_names()
    assert {names[id(model.odd_name.bias)] for model in (first, second)} == {
        "odd_name.bias",
        "odd_name.bias #2",
    }


def test_a_module_whose_constructor_has_not_run_is_no_model():
    """Copying or scripting a model can leave such an object, on which `modules()` fails."""
    unfinished, model = nn.Linear.__new__(nn.Linear), nn.Linear(1, 1)
    found = set(map(id, paths.models()))
    assert id(model) in found and id(unfinished) not in found
