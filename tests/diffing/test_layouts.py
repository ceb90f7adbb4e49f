"""The search for a layout finds the ways in which people cut tensors, and no way that is a bug."""

import pytest

pytestmark = pytest.mark.full

CASES = """
    import torch
    from distdebug.rank.comparing.fitting import Fitter, Rules
    from distdebug.rank.recording.reading import Piece
    whole = torch.randn(24, 61)
    def error(parts, calls=1, reference=whole, may_sum=True):
        job = [Piece(n // calls, n % calls, part) for n, part in enumerate(parts)]
        fit = Fitter().fit([Piece(0, 0, reference)], job, Rules(1e-5, may_sum))
        return None if fit is None else fit.error.relative > 1e-5
    def each(parts, rank, size):
        return torch.cat([part.chunk(size)[rank] for part in parts])
    term, eighths = torch.randn(24, 61), whole.chunk(8)
    masked = whole.masked_fill(whole > 1, -torch.inf)
    healthy = {
        "replicas": error([whole] * 3),
        "uneven": error(whole.chunk(4, 1)),
        "padded": error(torch.nn.functional.pad(whole, (0, 3), value=9).chunk(4, 1)),
        "fused": error([each(whole.chunk(3), r, 4) for r in range(4)]),
        "grouped queries": error([each(whole.split([16, 4, 4]), r, 2) for r in range(2)]),
        "zigzag": error([torch.cat([eighths[r], eighths[7 - r]]) for r in range(4)]),
        "sampler": error([whole[r::4] for r in range(4)]),
        "sampler, microbatches": error([p for r in range(2) for p in whole[r::2].chunk(3)], 3),
        "two dimensions": error([p for rows in whole.chunk(2) for p in rows.chunk(3, 1)]),
        "inner ranks first": error([whole.chunk(4)[n] for n in (0, 2, 1, 3)]),
        "sum of halves": error([t.chunk(2)[d] for d in range(2) for t in (term, whole - term)]),
        "flattened": error(whole.flatten().split([1000, 464, 0])),
        "mask": error(masked.chunk(2), reference=masked),
        "ones": error([torch.ones(4)] * 2, reference=torch.ones(8)),
    }
    wrong = {
        "the same half": error([whole[:12]] * 2),
        "one replica": error([whole, whole, whole * 1.001]),
        "a sum where none may be": error([term, whole - term], may_sum=False),
        "rows in another order": error([whole.flip(0)]),
        "the diagonal only": error([whole[:12, :31], whole[12:, 31:]]) is not False,
        "a NaN": error([whole.where(whole < 2, torch.nan)]),
        "another mask": error([whole], reference=masked),
    }
    print([name for name, is_wrong in healthy.items() if is_wrong is not False])
    print([name for name, is_wrong in wrong.items() if not is_wrong])
"""


def test_which_layouts_fit(write, run):
    assert run("-n", 1, write(CASES)).out == "[rank 0] []\n[rank 0] []\n"


def test_the_sketch_of_an_empty_shard_can_be_read(write, run):
    script = write("""
        import torch
        from distdebug.rank.recording import sketches
        sketch = sketches.of_tensor(torch.ones(0, 5))
        print([sketches.sums_along(sketch, (0, 5), dim).tolist() for dim in (0, 1)])
    """)
    assert "[[0.0], [0.0]]" in run("-n", 1, script).out
