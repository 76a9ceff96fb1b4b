"""timm's MobileNetV5: stages of convolutions and attention, whose last ones are fused in a grid.

Its config has only the architecture's name and timm's arguments, so widths and kernels are read
from the tensors. Channels come last, where a norm and a 1 x 1 convolution are the usual operators.
"""

from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, Field, PositiveInt, model_validator

from greenroom.pipeline.convert.config import Config
from greenroom.pipeline.convert.writer import GraphWriter
from greenroom.pipeline.errors import ModelError

Kind = Literal["edge", "inverted", "attention", "coarse attention"]

_EPSILON = 1e-6
_LEVELS = 5  # the stem, and four stages that each start by halving the picture


def _stage(convolutions: int, pairs: int = 0, attention: Kind = "attention") -> list[Kind]:
    inverted: list[Kind] = ["inverted"]
    return inverted * convolutions + [attention, *inverted] * pairs


_EDGES: list[Kind] = ["edge"] * 3
_300M = [_EDGES, _stage(5), _stage(9, 14, "coarse attention"), _stage(1, 19)]
_BASE = [_EDGES, _stage(5), _stage(4, 6), _stage(1, 7)]


class _Arguments(BaseModel, extra="forbid"):
    pad_type: Literal["same", ""] | None = None
    msfa_indices: list[Annotated[int, Field(ge=-_LEVELS, lt=_LEVELS)]] = Field(
        default=[-2, -1], min_length=1
    )
    msfa_output_resolution: PositiveInt = 16
    in_chans: Literal[3] = 3

    @model_validator(mode="before")
    @classmethod
    def _drop_what_tensors_show(cls, content: Any) -> Any:
        """And what only training heeds."""
        dropped = """channel_multiplier group_size stem_size fix_stem stem_bias num_features
            layer_scale_init_value drop_rate drop_path_rate"""
        if not isinstance(content, dict):
            return content
        return {key: content[key] for key in content.keys() - dropped.split()}


class MobileNet(Config):
    architecture: Literal["mobilenetv5_300m_enc", "mobilenetv5_300m", "mobilenetv5_base"] = (
        "mobilenetv5_300m_enc"
    )
    arguments: _Arguments = Field(default=_Arguments(), validation_alias="model_args")
    hidden_size: PositiveInt = 2048

    @property
    def tokens(self) -> int:
        return self.arguments.msfa_output_resolution**2

    @property
    def pads_as_tensorflow(self) -> bool:
        """By the picture's size, with an odd pixel at the end."""
        usual = "same" if self.architecture.endswith("_enc") else ""
        return (usual if self.arguments.pad_type is None else self.arguments.pad_type) == "same"

    def write(self, graph: GraphWriter, prefix: str) -> str:
        """All of the graph. The result is [pictures * tokens, hidden_size]."""
        writer, graph.scope = _Writer(graph, self.pads_as_tensorflow), prefix
        pixels = graph.input("pixel_values", "f4", ("pictures", 3, "height", "width"))
        x = _Planes(graph.op("Transpose", pixels, perm=[0, 2, 3, 1]), 3)
        levels = [x := writer.gelu(writer.unit(x, f"{prefix}.conv_stem", stride=2))]
        layers, stages = (
            graph.package.checkpoint.layers,
            _300M if "300m" in self.architecture else _BASE,
        )
        for name, stage in zip(layers(f"{prefix}.blocks", len(stages)), stages, strict=True):
            for number, graph.scope in enumerate(layers(name, len(stage))):
                x = writer.block(x, graph.scope, stage[number], stride=1 if number else 2)
            levels.append(x)

        graph.scope = fusion = f"{prefix}.msfa"
        taken = sorted({index % _LEVELS for index in self.arguments.msfa_indices})
        x = writer.inverted(_side_by_side(graph, [levels[n] for n in taken]), f"{fusion}.ffn")
        grid = _pooled(graph, x.value, self.arguments.msfa_output_resolution)
        x = writer.norm(_Planes(grid, self.hidden_size), f"{fusion}.norm")
        return graph.op("Reshape", x.value, graph.ints([-1, self.hidden_size]))


class _Planes(NamedTuple):
    value: str  # [pictures, height, width, channels]
    channels: int


class _Writer:
    def __init__(self, graph: GraphWriter, pads_as_tensorflow: bool) -> None:
        self._graph, self._checkpoint = graph, graph.package.checkpoint
        self._pads_as_tensorflow = pads_as_tensorflow

    def block(self, x: _Planes, name: str, kind: Kind, stride: int) -> _Planes:
        if kind == "edge":
            y = self.gelu(self.norm(self._convolve(x, f"{name}.conv_exp", stride), f"{name}.bn1"))
            y = self.norm(self._convolve(y, f"{name}.conv_pwl"), f"{name}.bn2")
        elif kind == "inverted":
            y = self.inverted(x, name, stride)
        else:
            kv_stride = 1 if kind == "attention" else 2
            y = self._attention(self.norm(x, f"{name}.norm"), f"{name}.attn", kv_stride)
        if (scale := f"{name}.layer_scale.gamma") in self._checkpoint:
            y = self._apply("Mul", y, self._graph.weight(scale, (y.channels,)))
        return self._apply("Add", y, x.value) if stride == 1 else y

    def inverted(self, x: _Planes, name: str, stride: int = 1) -> _Planes:
        """Widens and narrows. Some start with a depthwise convolution, and one strides within."""
        if f"{name}.dw_start.conv.weight" in self._checkpoint:
            x = self.unit(x, f"{name}.dw_start")
        x = self.gelu(self.unit(x, f"{name}.pw_exp"))
        if stride > 1:
            x = self.gelu(self.unit(x, f"{name}.dw_mid", stride))
        return self.unit(x, f"{name}.pw_proj")

    def unit(self, x: _Planes, name: str, stride: int = 1) -> _Planes:
        return self.norm(self._convolve(x, f"{name}.conv", stride), f"{name}.bn")

    def norm(self, x: _Planes, name: str) -> _Planes:
        weight = self._graph.weight(f"{name}.weight", (x.channels,))
        return self._apply("RMSNormalization", x, weight, epsilon=_EPSILON)

    def gelu(self, x: _Planes) -> _Planes:
        return self._apply("Gelu", x, approximate="tanh")

    def _attention(self, x: _Planes, name: str, kv_stride: int) -> _Planes:
        """All heads share their keys, so they are so many more queries of a single head."""
        graph = self._graph

        def project(part: str, stride: int = 1) -> _Planes:
            y, own = x, f"{name}.{part}"
            if stride > 1:
                y = self.norm(self._convolve(y, f"{own}.down_conv", stride), f"{own}.norm")
            return self._convolve(y, f"{own}.proj")

        q, k, v = project("query"), project("key", kv_stride), project("value", kv_stride)
        rows = (
            graph.op("Reshape", each.value, graph.ints([0, -1, head.channels]))
            for each, head in ((q, k), (k, k), (v, v))
        )
        y = graph.op("com.microsoft.MultiHeadAttention", *rows, num_heads=1)
        y = graph.op("Reshape", y, _sizes(graph, graph.op("Shape", x.value, end=3), -1))
        heads = q.channels // k.channels
        return self._convolve(_Planes(y, heads * v.channels), f"{name}.output.proj")

    def _convolve(self, x: _Planes, name: str, stride: int = 1) -> _Planes:
        graph, weight = self._graph, f"{name}.weight"
        shape = self._checkpoint.shards.shape(weight)
        if len(shape) != 4 or 0 in shape or x.channels % shape[1]:
            raise ModelError(f"{weight} is {shape}, not a kernel for {x.channels} channels")
        outputs, inputs, *kernel = shape
        if (inputs, kernel, stride) == (x.channels, [1, 1], 1):
            y = graph.op("MatMul", x.value, graph.weight(weight, shape, lambda w: w[..., 0, 0].T))
        else:
            even: dict[str, Any] = {"pads": [(size + stride - 2) // 2 for size in kernel] * 2}
            y = graph.op(
                "Conv",
                graph.op("Transpose", x.value, perm=[0, 3, 1, 2]),
                graph.weight(weight, shape),
                strides=[stride] * 2,
                group=x.channels // inputs,
                **{"auto_pad": "SAME_UPPER"} if self._pads_as_tensorflow else even,
            )
            y = graph.op("Transpose", y, perm=[0, 2, 3, 1])
        if f"{name}.bias" in self._checkpoint:
            y = graph.op("Add", y, graph.weight(f"{name}.bias", (outputs,)))
        return _Planes(y, outputs)

    def _apply(self, operator: str, x: _Planes, *others: str, **attributes: Any) -> _Planes:
        return _Planes(self._graph.op(operator, x.value, *others, **attributes), x.channels)


def _side_by_side(graph: GraphWriter, levels: list[_Planes]) -> _Planes:
    """The channels of all, at the size of the first."""
    first, *others = (level.value for level in levels)
    size = graph.op("Shape", first, start=1, end=3)
    joined = graph.op("Concat", first, *(_nearest(graph, x, size) for x in others), axis=3)
    return _Planes(joined, sum(level.channels for level in levels))


def _pooled(graph: GraphWriter, x: str, side: int) -> str:
    """To a square: by averages where its side divides the picture's two, or else bilinearly."""
    op, ints = graph.op, graph.ints
    size = op("Shape", x, start=1, end=3)
    cell = op("Div", op("Add", size, ints(side - 1)), ints(side))
    whole = op("Mul", cell, ints(side))
    tall, wide = (op("Gather", cell, ints([axis])) for axis in (0, 1))
    cells = op("Reshape", _nearest(graph, x, whole), _sizes(graph, 0, side, tall, side, wide, -1))
    averages = op("ReduceMean", cells, ints([2, 4]), keepdims=0)
    sampled = op("Resize", x, "", "", ints([side, side]), axes=[1, 2], mode="linear")
    divides = op("Equal", op("ReduceSum", op("Sub", whole, size)), ints(0))
    return op("Where", divides, averages, sampled)


def _nearest(graph: GraphWriter, x: str, size: str) -> str:
    as_torch: dict[str, Any] = {
        "coordinate_transformation_mode": "asymmetric",
        "nearest_mode": "floor",
    }
    return graph.op("Resize", x, "", "", size, axes=[1, 2], **as_torch)


def _sizes(graph: GraphWriter, *parts: int | str) -> str:
    return graph.op(
        "Concat", *(graph.ints([p]) if isinstance(p, int) else p for p in parts), axis=0
    )
