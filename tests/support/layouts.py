"""Tiny graphs in each exporter's naming, whose tokens can be worked out with integers.

Every decoder predicts the last digit of a sum over the tokens so far. See `digits`.
"""

import json
import math

import onnx

DIGITS = 10
IMAGE, AUDIO = 10, 11  # placeholder ids, which the vocabulary has after the digits


def save(path, text):
    """`text` is a graph in ONNX's own syntax."""
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> g {text}'), path)


def save_json(path, content):
    path.write_text(json.dumps(content))


def digits(values, count, bias=0):
    """What follows tokens that embed as `values`, where each call's sum also gets `bias`."""
    answer = []
    while len(answer) < count:
        answer.append((sum(values) + sum(answer) + bias) % DIGITS)
    return answer


_CONSTANTS = f"""int64 one = {{1}}, int64[1] ones = {{1}}, int64[1] twos = {{2}},
    float turn = {{{2 * math.pi / DIGITS}}},
    float[12] digits = {{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 0.5, 0.5}}"""
_FROM_IDS = "numbers = Cast<to = 1>({}) x = Unsqueeze(numbers, twos)"


def decoder(
    past="past_key_values.0.{}",
    present="present.0.{}",
    *,
    ids="input_ids",
    head="1",
    inputs="",
    outputs="",
    nodes="bias = Sub(turn, turn)",
    constants="",
):
    """Its keys are the embeddings. Without `ids` it takes those. `nodes` compute `bias`."""
    first = f"int64[b, new] {ids}" if ids else "float[b, new, 1] inputs_embeds"
    key, value, keys, values = (
        f'"{n.format(h)}"' for n in (past, present) for h in ("key", "value")
    )
    old, kept = f"float[b, 1, old, {head}]", f"float[b, 1, total, {head}]"
    return f"""({first}, {old} {key}, {old} {value} {inputs})
        => (float[b, new, 12] logits, {kept} {keys}, {kept} {values} {outputs})
        <{_CONSTANTS} {constants}> {{
        {_FROM_IDS.format(ids) if ids else "x = Identity(inputs_embeds)"}
        {nodes}
        row = Unsqueeze(x, ones)
        {keys} = Concat<axis = 2>({key}, row)
        {values} = Concat<axis = 2>({value}, row)
        before = ReduceSum<keepdims = 0>({key}, twos)
        within = CumSum(x, one)
        running = Sum(before, within, bias)
        distance = Sub(running, digits)
        angle = Mul(distance, turn)
        logits = Cos(angle)
    }}"""


def encoder(source, *targets, shape="[n, 1]"):
    """It doubles its input."""
    outputs = ", ".join(f'float{shape} "{target}"' for target in targets)
    nodes = " ".join(f'"{target}" = Add({source}, {source})' for target in targets)
    return f"(float{shape} {source}) => ({outputs}) {{ {nodes} }}"


def embedding(**placeholders):
    """A token embeds as its id. Each keyword is a feature input and the id that it replaces."""
    inputs = "".join(f", float[{name}_rows, 1] {name}" for name in placeholders)
    constants = "".join(f", int64 {name}_id = {{{token}}}" for name, token in placeholders.items())
    nodes, merged = _FROM_IDS.format("input_ids"), "x"
    for name in placeholders:
        nodes += f"""
            {name}_here = Equal(input_ids, {name}_id)
            {name}_axes = NonZero({name}_here)
            {name}_places = Transpose({name}_axes)
            {name}_merged = ScatterND({merged}, {name}_places, {name})"""
        merged = f"{name}_merged"
    return f"""(int64[b, new] input_ids {inputs}) => (float[b, new, 1] inputs_embeds)
        <int64[1] twos = {{2}} {constants}> {{ {nodes} inputs_embeds = Identity({merged}) }}"""
