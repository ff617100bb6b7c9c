"""A GPU kernel for candidates' narrow convolutions, with the pool that follows them.

cuDNN is slow on groups of a few channels, and writes every output only for the pool to read it
back. Here a convolution and its pool are one matrix product: the filter is widened to the pool's
window, each cell of that window is a column of its own, and only their maximum is written.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

CONFIG = {"PIXELS": 128, "COLUMNS": 64, "DEPTH": 32, "num_warps": 4, "num_stages": 3}

Pair = tuple[int, int]


def convolve(
    images: Tensor, weight: Tensor, bias: Tensor | None, stride: Pair, padding: Pair, pool: int
) -> Tensor:
    """`max_pool2d(conv2d(...), pool)` for each of `n` candidates, as `[n, batch, units, h, w]`.

    `weight` is `[n, units, channels, rows, columns]` and `bias` `[n, units]`. `images` have the
    candidates' axis too, unless all share them. `pool` is a power of two.
    """
    count, units, channels, *size = weight.shape
    shared = images.ndim == 4
    images = images.movedim(-3, -1).contiguous()
    batch, *sides, _ = images.shape[-4:]
    pooled = [
        ((side + 2 * pad - span) // step + 1) // pool
        for side, pad, span, step in zip(sides, padding, size, stride, strict=True)
    ]
    outputs = images.new_empty(count, batch, *pooled, units)
    pixels, filters = batch * pooled[0] * pooled[1], count * units if shared else units
    config = dict(CONFIG)
    config["COLUMNS"] = min(config["COLUMNS"], max(16, triton.next_power_of_2(filters) * pool**2))
    grid = (
        triton.cdiv(pixels, config["PIXELS"]),
        triton.cdiv(filters * pool**2, config["COLUMNS"]),
        1 if shared else count,
    )
    rounded = torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
    _convolve[grid](
        images,
        weight.movedim(2, -1).contiguous(),
        None if bias is None else bias.contiguous(),
        outputs,
        batch,
        filters // units,
        *(*sides, channels, *pooled, units, *size, *stride, *padding, pool),
        PRECISION="tf32" if rounded else "tf32x3",
        **config,
    )
    return outputs.movedim(-1, 2)


@triton.jit(do_not_specialize=["batch", "sharing"])
def _convolve(  # type: ignore[no-untyped-def]
    images, weight, bias, outputs, batch, sharing,
    H: tl.constexpr, W: tl.constexpr, C: tl.constexpr,
    OUT_H: tl.constexpr, OUT_W: tl.constexpr, UNITS: tl.constexpr,
    SPAN_Y: tl.constexpr, SPAN_X: tl.constexpr, STEP_Y: tl.constexpr, STEP_X: tl.constexpr,
    PAD_Y: tl.constexpr, PAD_X: tl.constexpr, POOL: tl.constexpr, PRECISION: tl.constexpr,
    PIXELS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Some pooled pixels of some filters. Those of candidates `sharing` images are one list."""
    CELLS: tl.constexpr = POOL * POOL
    WIDE_Y: tl.constexpr = SPAN_Y + (POOL - 1) * STEP_Y
    WIDE_X: tl.constexpr = SPAN_X + (POOL - 1) * STEP_X
    FAN_IN: tl.constexpr = SPAN_Y * SPAN_X * C
    candidate, pixels = tl.program_id(2).to(tl.int64), batch * OUT_H * OUT_W
    images += candidate * batch * (H * W * C)
    weight += candidate * (UNITS * FAN_IN)

    pixel = tl.program_id(0) * PIXELS + tl.arange(0, PIXELS)[:, None]
    image = pixel // (OUT_H * OUT_W)
    top, left = pixel // OUT_W % OUT_H * POOL * STEP_Y, pixel % OUT_W * POOL * STEP_X
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    down, across = column % CELLS // POOL * STEP_Y, column % POOL * STEP_X
    sums = tl.zeros((PIXELS, COLUMNS), tl.float32)
    for start in range(0, WIDE_Y * WIDE_X * C, DEPTH):
        tap = start + tl.arange(0, DEPTH)
        row, place, channel = tap // (WIDE_X * C), tap // C % WIDE_X, tap % C
        y, x = top + row[None, :] - PAD_Y, left + place[None, :] - PAD_X
        inside = (pixel < pixels) & (row < WIDE_Y)[None, :]
        inside = inside & (y >= 0) & (y < H) & (x >= 0) & (x < W)
        patches = tl.load(images + ((image * H + y) * W + x) * C + channel[None, :], inside, 0.0)
        v, u = row[:, None] - down, place[:, None] - across
        real = column // (CELLS * UNITS) < sharing
        real = real & (v >= 0) & (v < SPAN_Y) & (u >= 0) & (u < SPAN_X)
        taps = weight + column // CELLS * FAN_IN + (v * SPAN_X + u) * C + channel[:, None]
        sums = tl.dot(patches, tl.load(taps, real, 0.0), sums, input_precision=PRECISION)

    best = tl.max(tl.reshape(sums, (PIXELS, COLUMNS // CELLS, CELLS)), 2)
    unit = tl.program_id(1) * (COLUMNS // CELLS) + tl.arange(0, COLUMNS // CELLS)[None, :]
    if bias is not None:
        best += tl.load(bias + candidate * UNITS + unit, unit // UNITS < sharing, 0.0)
    at = ((candidate + unit // UNITS) * pixels + pixel) * UNITS + unit % UNITS
    tl.store(outputs + at, best, (pixel < pixels) & (unit // UNITS < sharing))
