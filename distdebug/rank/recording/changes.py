"""What `diff` changes in a run: it turns dropout off, adds noise, or copies in weights."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Iterable
from typing import Any

from distdebug.model import recording
from distdebug.rank.core.patching import PatchedCall, change_argument, loaded_torch, observe
from distdebug.rank.core.unobserved import unobserved
from distdebug.rank.recording import layouts, reading, values
from distdebug.rank.recording.reading import Listed, Piece
from distdebug.rank.tensors import examine, shard_formats

_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout")
_ATTENTION = ("query", "key", "value", "attn_mask", "dropout_p")

has_removed_dropout = False
guessed: list[str] = []  # weights whose parts were joined without knowing how they are cut


def turn_dropout_off(torch: Any) -> None:
    def zero(probability: float) -> float:
        global has_removed_dropout
        has_removed_dropout |= probability > 0
        return 0.0

    def before_module(call: PatchedCall) -> None:
        if isinstance(module := call.args[0], torch.nn.RNNBase):  # its dropout is inside a kernel
            module.dropout = zero(module.dropout)

    observe(torch.nn.Module, "_call_impl", before_module)
    functional = torch.nn.functional
    for name in (*_DROPOUTS, "feature_alpha_dropout"):
        change_argument(functional, name, "p", zero)
    change_argument(functional, "scaled_dot_product_attention", "dropout_p", zero, _ATTENTION)
    change_argument(torch, "dropout", "p", zero, ("input", "p"))


def with_noise(result: Any, size: float, name: str) -> Any:
    """A module's result, times 1 + size * N(0, 1). The script's random numbers are not touched."""
    if type(result) is tuple and result:
        return (with_noise(result[0], size, name), *result[1:])
    if not (examine.is_tensor(result) and result.is_floating_point()):
        return result
    torch, is_dtensor = loaded_torch(), shard_formats.is_dtensor(result)
    local = result.to_local() if is_dtensor else result
    with unobserved():
        generator = torch._C.Generator().manual_seed(zlib.crc32(name.encode()))
        noise = torch.randn(local.shape, generator=generator, dtype=torch.float32, device="cpu")
        factors = (1 + size * noise.to(torch.promote_types(local.dtype, noise.dtype))).to(
            local.device
        )
    noisy = (local * factors).to(local.dtype)
    if not is_dtensor:
        return noisy
    whole = {"shape": result.shape, "stride": result.stride()}
    return type(result).from_local(noisy, result.device_mesh, result.placements, **whole)


def copy_weights(folder: str, parameters: Iterable[tuple[str, Any]]) -> None:
    """Give the parameters the values that they had at the start of another recording."""
    for name, parameter in parameters:
        if not (listed := _first_weights(folder).get(name)):
            continue
        pieces = reading.pieces(folder, listed, (values.DTENSOR, values.MARKS))
        for target in {id(t): t for t in (parameter, values.trained_values(parameter))}.values():
            if (local := examine.local_values(target)) is None:
                continue
            part = values.placement(target, local, parameter) or {}
            shape = tuple(part.get("whole_shape", local.shape))
            if (whole := _joined(name, pieces, shape, local)) is not None:
                local.detach().copy_(whole[reading.indexes_of(part["region"])] if part else whole)


@functools.cache
def _first_weights(folder: str) -> dict[str, list[Listed]]:
    found: dict[str, list[Listed]] = {}
    for index in recording.read(folder):
        for entry in index.entries:
            if entry.phase == recording.WEIGHTS:
                found.setdefault(entry.name, []).append(Listed(index.header.rank, entry))
    return found


def _joined(name: str, pieces: list[Piece], shape: tuple[int, ...], own: Any) -> Any:
    """The job's weight with this shape, or None if the script's own weight is to stay."""
    torch, first = loaded_torch(), pieces[0].tensor
    if tuple(first.shape) == shape:
        return first
    if tuple(own.shape) == shape and layouts.is_cut_from(own.detach().cpu(), pieces):
        return None
    parts = list({id(piece.tensor): piece.tensor for piece in pieces}.values())
    if first.dim() == 1 and sum(map(len, parts)) == torch.Size(shape).numel() and len(shape) > 1:
        return torch.cat(parts).view(shape)  # as FSDP1 and ZeRO-3 cut it
    cut = [
        dim
        for dim, sizes in enumerate(zip(first.shape, shape, strict=False))
        if len(set(sizes)) > 1
    ]
    if first.dim() != len(shape) or len(cut) != 1:
        return None
    whole = torch.cat(parts, cut[0])
    if whole.shape[cut[0]] < shape[cut[0]]:
        return None
    guessed.append(name)
    return whole.narrow(cut[0], 0, shape[cut[0]])
