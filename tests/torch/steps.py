"""The functions and layers that random programs are made of, as Python source.

`x` is the value so far, and `y` another tensor that broadcasts to it. `«a|b»` is one of `a` and
`b`. `programs.py` fills in the braces.
"""

_UNARY = """abs acos acosh asin asinh atan atanh ceil cos cosh erf erfc exp exp2 expm1 floor frac
isfinite isinf isnan log log10 log1p log2 logical_not nan_to_num neg reciprocal round rsqrt sigmoid
sign sin sinh sqrt square tan tanh trunc"""
_BINARY = """atan2 copysign eq fmax fmin fmod ge gt hypot le logaddexp logical_and logical_or
logical_xor lt maximum minimum mul ne pow remainder xlogy"""
_ACTIVATIONS = """celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish
relu relu6 selu silu softplus softshrink softsign tanhshrink"""
_REDUCTIONS = "all amax amin any argmax argmin logsumexp mean nansum prod std sum var"
_MODE = "«'zeros'|'zeros'|'reflect'|'replicate'|'circular'»"

STEPS = [
    *(f"torch.{name}(x)" for name in _UNARY.split()),
    *(f"torch.{name}(x, y)" for name in _BINARY.split()),
    *(f"F.{name}(x)" for name in _ACTIVATIONS.split()),
    *(f"x.{name}({{dim}}, keepdim={{flag}})" for name in _REDUCTIONS.split()),
    # Arithmetic
    "x «+|-|*|/|//|%|**» «2|255|0.3|-3»",
    "«1|0.5|2» «-|/|**» x",
    "x + (torch.arange({W}) + 0.5) * 8",
    "x * torch.linspace(-1, 1, {W})",
    "torch.add(x, y, alpha=«1|2|0.2»)",
    "torch.sub(x, y, alpha=«1|3|-0.5»)",
    "torch.div(x, y, rounding_mode=«None|'floor'|'trunc'»)",
    "torch.addcmul(x, x, y, value=0.5)",
    "torch.lerp(x, y, 0.3)",
    "torch.where(x > y, x, «y|0|-1.5»)",
    "x.clamp(«None|-1|0», «0.5|2|6»)",
    "x.masked_fill(y > 0, «0|-1e4|float('-inf')»)",
    "x.to(torch.«int64|int32|bool») * 2",
    "F.elu(x, 0.3)",
    "F.gelu(x, approximate='tanh')",
    "F.leaky_relu(x, 0.2)",
    "F.softplus(x, «1|2», «20|1»)",
    "F.threshold(x, 0.1, -2)",
    "F.glu(x, {dim})",
    # Along an axis
    "x.«sum|mean|max|min|median»()",
    "x.«max|min|median|sort|cummax|cummin»({dim})[«0|1»]",
    "x.topk(«1|2», {dim}, largest={flag})[«0|1»]",
    "x.«cumsum|cumprod|softmax|log_softmax|argsort»({dim})",
    "x.norm(«1|2|3|float('inf')», {dim})",
    "torch.var_mean(x, {dim}, correction=«0|1»)[«0|1»]",
    "torch.aminmax(x«|, dim=0»)[«0|1»]",
    "torch.diff(x, dim={dim})",
    "F.normalize(x, dim={dim})",
    "F.cosine_similarity(x, y, {dim})",
    "F.«mse_loss|l1_loss|smooth_l1_loss»(x, y.expand_as(x))",
    # Shapes and indices
    "x[«:, -1|-1|..., -2|..., None|..., ::2|:, 1:|..., -3:-1|:, None, :2|..., 1::3»]",
    "x[«:, [0, -1]|..., [0, 1, 1], [1, 0, -1]|[0, 0], :, [1, 0]»]",
    "x[x > 0].sum()",
    "x.masked_select(y > 0).sum()",
    "x.flatten(«0|1|-2»)",
    "x.reshape(«-1|-1, {W}|{W}, -1»)",
    "x.«transpose|movedim|swapaxes»({dim}, {dim})",
    "x.permute({order})",
    "x.«squeeze|unsqueeze|flip»({dim})",
    "x.unsqueeze(0).expand(2, *x.shape)",
    "x.repeat({repeats})",
    "x.repeat_interleave(2, {dim})",
    "x.roll(«1|-2|7», {dim})",
    "x.narrow({dim}, «0|1|-1», 1)",
    "x.«chunk|split|tensor_split»(«2|3», {dim})[«0|-1»]",
    "x.unbind({dim})[-1]",
    "x.unfold({dim}, 2, «1|2»)",
    "x.«tril|triu»(«0|1|-1»)",
    "x.diagonal(«0|1», -2, -1)",
    "torch.«cat|stack»([x, y.expand_as(x)], {dim})",
    "torch.rot90(x, «1|2|3», (-2, -1))",
    "x.index_select({dim}, torch.tensor([1, 0, 1]))",
    "x.gather(-1, y.expand_as(x).argsort(-1))",
    "x.«scatter|scatter_add»(-1, y.expand_as(x).argsort(-1), x * 2)",
    "x.index_put((x > y,), torch.tensor(3).to(x))",
    "x.index_fill({dim}, torch.tensor([0]), 2)",
    "x.slice_scatter(x[..., ::2] * 3, -1, step=2)",
    "F.one_hot(x.argmax(-1), {W})",
    "F.embedding(y.argmax(-1), x.reshape({W}, -1))",
    "F.pad(x, («1|2|-1», «0|1», 1, «0|2»), «'constant'|'reflect'|'replicate'|'circular'»)",
    "F.«pixel_shuffle|pixel_unshuffle|channel_shuffle»(x, 2)",
    "F.unfold(x, «2|3», padding=«0|1», stride=«1|2»)",
    "F.fold(F.unfold(x, 2), x.shape[2:], 2)",
    # Products
    "x @ x.mT",
    "torch.einsum('...ij,...kj->...ik', x, x + y)",
    "torch.outer(x.flatten()[:3], y.flatten())",
    "F.scaled_dot_product_attention(x, x + y, x, is_causal={flag})",
    "nn.Linear({W}, «3|16», {flag})",
    "nn.TransformerEncoderLayer({W}, «1|2», 8, 0, batch_first=True, norm_first={flag})",
    *(f"nn.{kind}({{W}}, 5, «1|2», bidirectional={{flag}})" for kind in ("GRU", "LSTM", "RNN")),
    # Layers of images
    f"nn.Conv{{D}}d({{C}}, 4, «1|2|3», «1|2», «0|1», «1|2», «1|2», {{flag}}, {_MODE})",
    f"nn.Conv{{D}}d({{C}}, {{C}}, «2|3», padding='same', groups=«1|{{C}}», padding_mode={_MODE})",
    "nn.ConvTranspose{D}d({C}, 4, «2|3», 2, «0|1», «0|1», «1|2»)",
    "nn.MaxPool{D}d(«2|3», «1|2», «0|1», ceil_mode={flag})",
    "nn.AvgPool{D}d(«2|3», «1|2», «0|1», {flag}, {flag})",
    "nn.Adaptive«Avg|Max»Pool{D}d(«1|2|3»)",
    "nn.LPPool{D}d(2, 2)",
    "F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2)",
    "nn.«Batch|Instance»Norm{D}d({C}, affine={flag}, track_running_stats={flag})",
    "nn.GroupNorm(«1|2», {C})",
    "nn.«Layer|RMS»Norm({W}, 1e-5)",
    "nn.LocalResponseNorm(«2|3», 0.1)",
    "nn.PReLU({C})",
    "nn.Dropout()",
    "F.interpolate(x, «7|3|scale_factor=2|scale_factor=1.5», mode='nearest«|-exact»')",
    "F.interpolate(x, «7|3|scale_factor=1.5», mode='«linear|bilinear|bicubic|trilinear»'"
    "«|, align_corners=True|, antialias=True»)",
    "F.interpolate(x, 3, mode='area')",
    "F.grid_sample(x, x[:, :{D}].movedim(1, -1) / 2, '«bilinear|nearest|bicubic»', "
    "'«zeros|border|reflection»', {flag})",
]
