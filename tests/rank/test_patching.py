"""The registry of patches: what observers may do, and what their faults cost."""

import inspect
import signal
import sys
import types

import pytest

from distdebug.rank.core import channel, patching
from distdebug.rank.core.patching import Refusal, call_in, change_argument, observe, replace

from harness.versions import NEEDS_RECORDER


@pytest.fixture
def library():
    def scale(value, factor=2, *, offset=0):
        module.frames.append(sys._getframe(1))
        return value * factor + offset

    module = types.ModuleType("library")
    module.scale, module.frames = scale, []
    return module


@pytest.fixture
def warnings(monkeypatch):
    sent = []
    monkeypatch.setattr(channel, "is_open", lambda: True)
    monkeypatch.setattr(channel, "send", lambda notice: sent.append(notice.text))
    monkeypatch.setattr(channel, "_reported_faults", set())
    return sent


@pytest.mark.parametrize(
    ("args", "kwargs", "given"),
    [
        ((3, 5), {}, 5),
        ((3,), {"factor": 5}, 5),
        ((), {"factor": 5, "value": 3}, 5),
        ((3,), {}, None),
    ],
)
def test_an_argument_is_read_and_set_by_name_however_it_is_passed(library, args, kwargs, given):
    seen = []

    def tenfold(call):
        seen.append((call["value"], call["factor"]))
        call["factor"] = 10

    observe(library, "scale", tenfold)
    assert library.scale(*args, **kwargs) == 30
    assert seen == [(3, given)]


def test_change_argument_touches_only_an_argument_that_is_given(library):
    change_argument(library, "scale", "factor", abs)
    change_argument(library, "scale", "offset", abs)
    change_argument(library, "absent_in_this_version", "factor", abs)
    assert [library.scale(3, -5), library.scale(3, factor=-5, offset=-1)] == [15, 16]
    assert library.scale(-3) == -6


def test_many_patches_share_one_wrapper_and_nest_newest_first(library):
    original, order = library.scale, []

    def noting(name):
        def around(call):
            order.append(f"before {name}")
            yield
            order.append(f"after {name}: {call.result}")

        return around

    first, second = noting("first"), noting("second")
    observe(library, "scale", first)
    replace(library, "scale", lambda scale, value: scale(value) + 1)
    observe(library, "scale", second)
    assert library.scale(3) == 7
    assert order == ["before second", "before first", "after first: 7", "after second: 7"]
    assert library.scale.__wrapped__ is patching.patches[library, "scale"].original is original
    assert inspect.signature(library.scale) == inspect.signature(original)
    wrappers = library.frames[0].f_back
    assert call_in(wrappers, first).args == [3]
    assert call_in(wrappers, noting("other")) is call_in(sys._getframe()) is None


def fails_before(call):
    call["a_parameter_that_was_renamed"] = 0


def fails_after(call):
    yield
    raise ValueError("ours")


@pytest.mark.parametrize("faulty", [fails_before, fails_after])
def test_a_fault_costs_one_warning_and_other_observers_still_run(library, warnings, faulty):
    seen = []
    observe(library, "scale", lambda call: seen.append(call["value"]))
    observe(library, "scale", faulty)
    assert [library.scale(3), library.scale(4)] == [6, 8]
    assert seen == [3, 4]
    (warning,) = warnings
    assert warning.startswith("warning: cannot follow scale here (ValueError: ")


def test_the_functions_own_error_passes_even_if_an_observer_then_fails(library, warnings):
    steps = []

    def around(call):
        try:
            yield
            steps.append("returned")
        finally:
            steps.append("ended")
            raise KeyError("ours")

    observe(library, "scale", around)
    with pytest.raises(TypeError, match="NoneType"):
        library.scale(None)
    assert (steps, len(warnings)) == (["ended"], 1)


@pytest.mark.parametrize("error", [Refusal, KeyboardInterrupt, SystemExit])
def test_a_refusal_or_an_interrupt_stops_the_call(library, warnings, error):
    def stop(call):
        raise error

    observe(library, "scale", stop)
    with pytest.raises(error):
        library.scale(3)
    assert library.frames == warnings == []


def test_an_error_from_the_scripts_signal_handler_is_no_fault_of_ours(library, warnings, cleanup):
    def time_out(number, frame):
        raise TimeoutError

    cleanup.callback(signal.signal, signal.SIGUSR1, signal.signal(signal.SIGUSR1, time_out))
    observe(library, "scale", lambda call: signal.raise_signal(signal.SIGUSR1))
    with pytest.raises(TimeoutError):
        library.scale(3)
    assert warnings == []


def test_c10d_takes_keywords_and_survives_a_faulty_observer(gloo, run, launch):
    script = gloo("""
        from datetime import timedelta
        from distdebug.rank.core import patching
        c10d = dist.distributed_c10d
        group, _ = c10d._new_process_group_helper(
            group_size=2, group_rank=rank, global_ranks_in_group=[0, 1], backend="gloo",
            store=c10d._get_default_store(), group_name="mine", timeout=timedelta(seconds=60),
        )
        patching.observe(dist.Work, "wait", lambda call: 1 / 0)
        x = torch.ones(1)
        for _ in range(3):
            group.allreduce([x]).wait()
        print("sum", x.item())
        dist.barrier()
    """)
    job = launch("-n", 2, script)
    job.has_fault_of_ours = True
    assert job.wait() == 0
    assert job.out.count("sum 8.0") == 2
    assert job.err.count("cannot") == 1
    assert "cannot follow wait here (ZeroDivisionError: division by zero); going on" in job.err


@pytest.mark.parametrize("options", [[], ["--cpu"]])
def test_the_registry_lists_all_of_our_code_in_torch_each_wrapped_once(write, run, options):
    script = write("""
        import sys, torch, torch.distributed.fsdp, torch.distributed.tensor
        from distdebug.rank.core import frames, patching

        def unwrapped(value):
            inner = {property: lambda v: v.fset, staticmethod: lambda v: v.__func__}
            return inner.get(type(value), lambda v: v)(value)

        def is_ours(value):
            value = unwrapped(value)
            is_function = type(value) is type(is_ours)
            return is_function and frames.is_ours(value.__code__.co_filename)

        modules = [m for name, m in sys.modules.items() if name.split(".")[0] == "torch"]
        classes = {c for m in modules for c in vars(m).values() if issubclass(type(c), type)}
        owners = [*modules, *(c for c in classes if str(c.__module__).startswith("torch"))]
        found = {
            (owner, name): unwrapped(value)
            for owner in owners for name, value in vars(owner).items() if is_ours(value)
        }
        listed = [found[name] for name in found if name in patching.patches]
        # A module that torch imports later may hold a patched function under a second name.
        print("unlisted", [name for name in found if found[name] not in listed])
        nested = [name for name, patch in patching.patches.items() if is_ours(patch.original)]
        print("nested", [name for name in nested if "c10d" in str(name)])
        print("listed", len(listed) > 50)
    """)
    assert run("-n", 1, *options, script).out.split("\n")[:3] == [
        "[rank 0] unlisted []",
        "[rank 0] nested []",
        "[rank 0] listed True",
    ]


@pytest.mark.full
@NEEDS_RECORDER
def test_a_rank_answers_while_torch_is_missing_from_sys_modules(gloo, launch, status, tmp_path):
    """importlib takes a module out for a moment, as its import ends."""
    script = gloo("""
        from distdebug.rank.c10d import flight_recorder
        module = sys.modules.pop("torch")
        print([record.name for record in flight_recorder.recent()], "torch" in sys.modules)
        while not os.path.exists("go"): time.sleep(0.01)  # @missing
        sys.modules["torch"] = module
    """)
    job = launch("-n", 1, script)
    line = script.line("missing")
    status(lambda found: found["ranks"][0]["line"] == line or "warning" in job.err)
    (tmp_path / "go").touch()
    assert job.wait() == 0 and "warning" not in job.err
    assert job.out == "[rank 0] ['barrier'] False\n"


@pytest.mark.full
def test_a_snapshot_taken_while_a_tensor_is_printed_changes_no_later_operator(plain, run):
    """A snapshot holds the script's frames for a moment, and so keeps their locals alive."""
    script = plain("""
        import torch
        from torch import _tensor_str

        class Sampled(_tensor_str._Formatter):
            def __init__(self, tensor):
                held.append(sys._getframe(1))
                while (frame := held[-1].f_back) is not None:
                    held.append(frame)
                super().__init__(tensor)

        held, _tensor_str._Formatter = [], Sampled
        x = torch.ones(2, 2)
        with torch.autocast("cpu", dtype=torch.bfloat16):
            repr(x)
        print(torch.vmap(torch.sum)(x).tolist())
        held.clear()
        print((x @ x).dtype)
    """)
    assert run("-n", 1, script).out == "[rank 0] [2.0, 2.0]\n[rank 0] torch.float32\n"
