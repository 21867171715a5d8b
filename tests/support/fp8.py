"""What rounding to FP8 must give, written with torch's ops."""

import torch
import torch.nn.functional as F

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def in_blocks(matrix, scale_rows, power_of_two=True):
    """Its e4m3 values, filled up to whole blocks with zeros, and their scales."""
    rows, cols = matrix.shape[-2:]
    padded = F.pad(matrix.detach().float(), (0, -cols % 128, 0, -rows % 128))
    blocks = padded.unflatten(-1, (-1, 128)).unflatten(-3, (-1, scale_rows))
    scales = (blocks.abs().amax((-3, -1), keepdim=True) * (1 / 448)).clamp(min=2.0**-120)
    if power_of_two:
        mantissa, exponent = scales.frexp()
        scales = ((exponent - (mantissa == 0.5).int() + 127) << 23).view(torch.float32)
    values = (blocks / scales).clamp(-448, 448).to(E4M3)
    return values.view(padded.shape), scales.squeeze(-1).squeeze(-2)


def decoded(values, scales, scale_rows):
    rows, cols = values.shape[-2:]
    each = scales.double().repeat_interleave(scale_rows, -2).repeat_interleave(128, -1)
    return values.double() * each[..., :rows, :cols]


def rounded(matrix, scale_rows):
    rows, cols = matrix.shape[-2:]
    return decoded(*in_blocks(matrix, scale_rows), scale_rows)[..., :rows, :cols]


def as_kept(matrix):
    """As backward has it: with a scale for each 8x8."""
    rows, cols = matrix.shape
    padded = F.pad(matrix.detach().float(), (0, -cols % 8, 0, -rows % 8))
    squares = padded.unfold(0, 8, 8).unfold(1, 8, 8)
    squares = rounded(squares.reshape(-1, 64), 1).view(squares.shape)
    return squares.transpose(1, 2).reshape(padded.shape)[:rows, :cols]


def product(a, b):
    """`a @ b.T` by the training recipe, in float64."""
    return rounded(a, 1) @ rounded(b, 128).T


def powers_of_two(*shape, device):
    return 2.0 ** torch.randint(-2, 3, shape, device=device).float()


def error(actual, exact):
    return ((actual.double() - exact).norm() / exact.norm()).item()
