"""Block FP8 of whole tensors, in plain torch."""

import torch

import pydist

FP8 = torch.float8_e4m3fn
SMALL = pydist.BlockFp8(block=(4, 4))


def spread(scales, block, shape):
    wide = scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    return wide[..., : shape[-2], : shape[-1]]


def quantize(x, scheme):
    x, (rows, columns) = x.float(), scheme.block
    padded = torch.nn.functional.pad(x.abs(), (0, -x.shape[-1] % columns, 0, -x.shape[-2] % rows))
    largest = padded.unflatten(-1, (-1, columns)).unflatten(-3, (-1, rows)).amax((-3, -1))
    scales = largest.clamp_min(1e-12) / torch.tensor(448.0)
    if scheme.power_of_two:
        scales = scales.double().log2().ceil().exp2().float()
    return (x * spread(1 / scales, scheme.block, x.shape)).clamp(-448, 448).to(FP8), scales


def quantized(full, model, scheme):
    """The tensors of the quantised `model`, from the plain ones."""
    result = dict(full)
    for name in (name for name in full if f"{name}_scale_inv" in model.shapes):
        result[name], result[f"{name}_scale_inv"] = quantize(full[name], scheme)
    return result


def dequantized(full, block):
    result = {name: x for name, x in full.items() if not name.endswith("_scale_inv")}
    for name in (name for name in result if f"{name}_scale_inv" in full):
        scales = full[f"{name}_scale_inv"].float()
        result[name] = full[name].float() * spread(scales, block, full[name].shape)
    return result


def realistic(model, seed=0):
    """Heavy tails, so that every block has its own scale, and some blocks of zeros."""
    generator, full = torch.Generator().manual_seed(seed), {}
    for name, shape in model.shapes.items():
        values = torch.randn(shape, generator=generator) ** 3
        if len(shape) > 1:
            values[..., :4, :8] = 0
        full[name] = values.to(getattr(torch, model.dtype_of(name)))
    return full
