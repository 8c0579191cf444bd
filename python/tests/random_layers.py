"""Layers and functions of torch.nn with random, awkward settings.

Each maker takes the draws and the shape of its input. One marked `fixed` needs the lengths after
the channels, or of the sequence, to stay as they are.
"""

import math

import torch
from torch import nn
from torch.nn import functional as F  # noqa: F401  (the expressions use it)

ANY, IMAGES, SEQUENCES = [], [], []


def among(family, fixed=False):
    def add(maker):
        family.append((maker, fixed))
        return maker

    return add


class Apply(nn.Module):
    """An expression in `x`, the mask `seen` of a sequence, and its own parts as `m`."""

    def __init__(self, text, **parts):
        super().__init__()
        self.text, self.function = text, eval(f"lambda m, x, seen: {text}")
        for name, part in parts.items():
            setattr(self, name, part)

    def extra_repr(self):
        return self.text

    def forward(self, x, seen):
        return self.function(self, x, seen)


class Stopped(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.live, self.target = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x):
        with torch.no_grad():
            target = self.target(x).tanh() + self.live(x)
            target *= x.sigmoid()
        target += self.live(x)
        return target + self.target(x)


def flip(r):
    return r.random() < 0.5


@among(ANY)
def activation(r, shape):
    plain = "ReLU ReLU6 Tanh Sigmoid SiLU Mish SELU GELU Hardswish Hardsigmoid Softsign LogSigmoid"
    return r.choice(
        [
            *(getattr(nn, name)() for name in [*plain.split(), "Tanhshrink", "PReLU"]),
            nn.ReLU(inplace=flip(r)),
            nn.GELU("tanh"),
            nn.ELU(r.choice([0.3, 1.0, 2.0])),
            nn.CELU(r.choice([0.5, 2.0])),
            nn.LeakyReLU(r.choice([0.01, -0.5, 3.0])),
            nn.Softplus(r.choice([1.0, 0.3, 5.0]), r.choice([20.0, 2.0])),
            nn.Hardtanh(-0.7, 1.3),
            nn.Hardshrink(0.3),
            nn.Softshrink(0.3),
            nn.Threshold(0.1, -2.0),
            nn.Softmax(r.randrange(1, len(shape))),
            nn.LogSoftmax(r.randrange(1, len(shape))),
            nn.Softmin(-1),
        ]
    )


@among(ANY)
def function(r, shape):
    axis = r.randrange(1, len(shape))
    return Apply(
        r.choice(
            [
                "x.abs().add(0.1).log()",
                "x.abs().log1p() * x.sign()",
                "x.clamp(max=3).expm1()",
                "x.abs().add(0.5).pow(0.7)",
                "x.square().add(1).rsqrt()",
                "x.sin() + x.cos() * x.erf()",
                "x.tanh().mul(0.9).atanh()",
                "x.clamp(-0.43, 0.91) ** 3",
                "torch.where(x > 0.13, x, x * 0.1)",
                "torch.maximum(x, x.sin() + 0.3)",
                "torch.lerp(x, x.tanh(), 0.3)",
                "torch.logaddexp(x, -x) + x.logaddexp2(x * 0.5)",
                "F.binary_cross_entropy_with_logits(x, x.detach().cos().abs(), reduction='none')",
                "F.smooth_l1_loss(x, x.sin(), reduction='none', beta=0.3)",
                "x.tanh().mul(0.4).add(0.5).logit()",
                "torch.xlogy(x, x.square() + 0.1)",
                "torch.distributions.Normal(x.tanh(), x.sin().exp()).log_prob(x)",
                f"x.logcumsumexp({axis})",
                f"x * F.cosine_similarity(x, x.cos(), {axis}).unsqueeze({axis})",
                "x + (x.mul(3).round() / 3 - x).detach()",
                "x * x.data.sigmoid()",
                "x * 0.5 + x.detach() * 0.5",
                "x.tanh().add(0.13).remainder(-0.7)",
                "x.tanh().add(0.13).fmod(0.7)",
                f"x - x.mean({axis}, keepdim=True)",
                f"x - x.logsumexp({axis}, keepdim=True)",
                f"x + x.amax({axis}, keepdim=True)",
                f"x * x.var({axis}, keepdim=True, correction=0).add(1).rsqrt()",
                f"F.normalize(x + 0.1, dim={axis})",
                f"x / (x + 0.1).norm(p=1, dim={axis}, keepdim=True).add(1)",
                f"x.cumsum({axis}) * 0.3",
                f"x.flip({axis})",
                f"x + x.roll({r.choice([-1, 1])}, {axis})",
                f"x + x.select({axis}, -1).unsqueeze({axis})",
                "x - x.mean(0) * 0.5",
            ]
        )
    )


@among(ANY)
def dropout(r, shape):
    """It next to never drops, so that both sides' gradients can be compared."""
    by_channel = {3: nn.Dropout1d, 4: nn.Dropout2d, 5: nn.Dropout3d}.get(len(shape), nn.Dropout)
    return r.choice([nn.Dropout, by_channel])(1e-12)


def axes(shape):
    return len(shape) - 2


def layer(name, shape):
    return getattr(nn, f"{name}{axes(shape)}d")


def each(r, shape, choices):
    return tuple(r.choice(choices) for _ in shape[2:])


@among(IMAGES)
@among(IMAGES)
def convolution(r, shape):
    groups = r.choice([1, 1, *(g for g in (2, 3, shape[1]) if shape[1] % g == 0)])
    same = r.random() < 0.3
    return layer("Conv", shape)(
        shape[1],
        groups * r.choice([1, 2, 3, 5, 16] if groups < 4 else [1, 2]),
        each(r, shape, [1, 2, 3, 3, 4]),
        stride=1 if same else each(r, shape, [1, 1, 2, 3]),
        padding="same" if same else each(r, shape, [0, 1, 2]),
        dilation=each(r, shape, [1, 1, 2]),
        groups=groups,
        bias=flip(r),
        padding_mode=r.choice(["zeros", "zeros", "reflect", "replicate", "circular"]),
    )


@among(IMAGES)
def transposed_convolution(r, shape):
    groups, stride = r.choice([1, shape[1]]), r.choice([1, 2, 3])
    return layer("ConvTranspose", shape)(
        shape[1],
        groups * r.choice([1, 2]),
        each(r, shape, [1, 2, 3, 4]),
        stride,
        each(r, shape, [0, 1]),
        r.randrange(stride),
        groups,
        flip(r),
        r.choice([1, 2]),
    )


@among(IMAGES)
def pool(r, shape):
    window = each(r, shape, [2, 3]), each(r, shape, [1, 2, 3]), each(r, shape, [0, 1])
    if flip(r):
        return layer("MaxPool", shape)(*window, r.choice([1, 1, 2]), ceil_mode=flip(r))
    return layer("AvgPool", shape)(*window, ceil_mode=flip(r), count_include_pad=flip(r))


@among(IMAGES, fixed=True)
def adaptive_pool(r, shape):
    # PyTorch exports the one for volumes only where it takes the mean of all.
    return layer("AdaptiveAvgPool", shape)(each(r, shape, [1, 2, 3, 5] if axes(shape) < 3 else [1]))


@among(IMAGES)
def channel_norm(r, shape):
    channels, eps = shape[1], r.choice([1e-5, 1e-3, 0.1])
    batch = layer("BatchNorm", shape)
    return r.choice(
        [
            batch(channels, eps, r.choice([0.1, 0.01, 0.7]), affine=flip(r)),
            batch(channels, eps).eval(),
            batch(channels, eps, track_running_stats=False),
            layer("InstanceNorm", shape)(channels, eps, affine=flip(r)),
            nn.GroupNorm(math.gcd(channels, r.choice([1, 2, 6])), channels, eps, affine=flip(r)),
            nn.LocalResponseNorm(r.choice([2, 3]), 0.3),
            nn.PReLU(channels),
        ]
    )


@among(IMAGES, fixed=True)
@among(IMAGES, fixed=True)
def resize(r, shape):
    smooth = [["linear"], ["bilinear", "bicubic"], ["trilinear"]][axes(shape) - 1]
    how = {"mode": r.choice(["nearest", "nearest-exact", *smooth, *smooth])}
    if flip(r):
        how["size"] = each(r, shape, [1, 2, 3, 7, 10, 14, 23])
    else:
        how["scale_factor"] = each(r, shape, [0.3, 0.5, 0.7, 0.8, 1.0, 1.1, 4 / 3, 1.5, 2.0])
        how["recompute_scale_factor"] = r.choice([None, None, True])
    if how["mode"] in smooth:
        how[r.choice(["align_corners", "antialias"][: 1 + (axes(shape) == 2)])] = flip(r)
        # Otherwise PyTorch's exporter drops the scale, or its gradient is not that of its result.
        scales = zip(shape[2:], how.get("scale_factor", ()), strict=False)
        if any(how.get("antialias") or int(length * scale) == length for length, scale in scales):
            how["recompute_scale_factor"] = True
    return Apply(f"F.interpolate(x, **{how})")


@among(IMAGES)
def padding(r, shape):
    mode = r.choice(["constant", "reflect", "replicate", "circular"])
    counts = [r.choice([0, 1, 2, -1] if mode == "constant" else [0, 1, 2]) for _ in shape[2:] * 2]
    return Apply(f"F.pad(x, {counts}, {mode!r}, {0.37 if mode == 'constant' else None})")


@among(IMAGES, fixed=True)
def rearrangement(r, shape):
    texts = ["F.pixel_shuffle(x, 2)", "F.pixel_unshuffle(x, 2)", "F.unfold(x, 2, padding=1)"]
    texts += ["x.transpose(1, -1)", "x[..., 1::2]", "x.flatten(2)", "F.glu(x, 1)"]
    return Apply(r.choice([*texts, "x.repeat_interleave(2, -1)", "torch.cat([x, x.tanh()], 1)"]))


@among(SEQUENCES)
def linear(r, shape):
    width = shape[-1]
    return r.choice(
        [
            nn.Linear(width, r.choice([1, 4, 6, 12, 17, 33]), bias=flip(r)),
            nn.Linear(width, width).requires_grad_(False),
            nn.utils.parametrizations.weight_norm(nn.Linear(width, 8)),
            Apply("m.mix(x, x.tanh())", mix=nn.Bilinear(width, width, 6)),
            Apply("torch.einsum('btd,de->bte', x, m.w)", w=nn.Parameter(torch.randn(width, 4))),
            Stopped(width),
        ]
    )


@among(SEQUENCES)
def row_norm(r, shape):
    norm = r.choice([nn.LayerNorm, nn.RMSNorm])
    return norm(shape[-1], r.choice([1e-5, 1e-2]), elementwise_affine=flip(r))


@among(SEQUENCES)
def recurrent(r, shape):
    kind, depth = r.choice([nn.LSTM, nn.GRU, nn.RNN]), r.choice([1, 2])
    more = {"nonlinearity": r.choice(["tanh", "relu"])} if kind is nn.RNN else {}
    more |= {"bias": flip(r), "bidirectional": flip(r), "dropout": 1e-12 * (depth - 1)}
    cell = kind(shape[-1], r.choice([1, 3, 8]), depth, batch_first=True, **more)
    return Apply("m.cell(x)[0]", cell=cell)


@among(SEQUENCES)
@among(SEQUENCES)
def attention(r, shape):
    heads, shared = r.choice([(1, 1), (2, 2), (4, 2), (3, 1)])
    width = r.choice([1, 4, 7])
    options = r.choice(
        [
            "",
            "is_causal=True",
            "attn_mask=seen[:, None, None]",
            "attn_mask=seen[:, None, :, None]",
            "attn_mask=(seen[:, None] & seen[:, :, None]).tril()[:, None]",
            "attn_mask=x[:, :, 0].tanh().masked_fill(~seen, -math.inf)[:, None, None]",
        ]
    )
    parts = (f"m.{name}(x).unflatten(-1, (-1, {width})).transpose(1, 2)" for name in "qkv")
    return Apply(
        f"F.scaled_dot_product_attention({', '.join(parts)}, enable_gqa={heads != shared}, "
        f"dropout_p={r.choice([0, 1e-12])} * m.training, scale={r.choice([None, 0.1, 2.0])}, "
        f"{options}).transpose(1, 2).flatten(2)",
        q=nn.Linear(shape[-1], heads * width),
        k=nn.Linear(shape[-1], shared * width),
        v=nn.Linear(shape[-1], shared * width),
    )


@among(SEQUENCES)
def transformer(r, shape):
    heads = math.gcd(shape[-1], r.choice([1, 2, 3]))
    if flip(r):
        mix = nn.MultiheadAttention(
            shape[-1], heads, 1e-12, flip(r), flip(r), add_zero_attn=True, batch_first=True
        )
        return Apply(f"m.mix(x, x, x, ~seen, {flip(r)})[0]", mix=mix)
    block = nn.TransformerEncoderLayer(
        shape[-1], heads, 9, 1e-12, r.choice(["relu", "gelu"]), batch_first=True, norm_first=flip(r)
    )
    return Apply("m.block(x, src_key_padding_mask=~seen)", block=block)


@among(SEQUENCES)
def masking(r, shape):
    table = nn.Embedding(3, shape[-1], padding_idx=r.choice([None, 0, -1]))
    return r.choice(
        [
            Apply("x.masked_fill(~seen[..., None], 0.5)"),
            Apply("x + m.table(seen.long().cumsum(1) % 3)", table=table),
            Apply("x + x.masked_fill(~seen[..., None], -1e9).softmax(1)"),
            Apply(
                "x + (x * seen[..., None]).sum(1, True) / seen.sum(1).clamp(min=1)[:, None, None]"
            ),
            Apply("x + x.gather(1, seen.long().argmax(1)[:, None, None].expand_as(x))"),
            Apply("x + x.scatter_add(-1, seen.long()[..., None] * 0, x[..., -1:])"),
        ]
    )
