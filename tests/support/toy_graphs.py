"""Packages whose next token is a sum that a test can work out by hand."""

import onnx
import yaml

VOCABULARY = 97
PLACEHOLDER = 96

_HEADER = '<ir_version: 10, opset_import: ["" : 18]>'
_CONSTANTS = "<int64[1] zero = {0}, int64[1] one = {1}, int64[2] kv_axes = {1, 3}>"
# From `score`, an int64 [1, tokens]. The placeholder is never the answer.
_LOGITS = f"""
    modulus = Constant <value_int = {PLACEHOLDER}> ()
    depth = Constant <value_int = {VOCABULARY}> ()
    off_on = Constant <value_floats = [0.0, 1.0]> ()
    winner = Mod(score, modulus)
    logits = OneHot(winner, depth, off_on)
"""
# From `ids`: `kv_sum` is the sum of the ids before this chunk, by way of the KV.
_KV = """
    as_float = Cast <to = 1> (ids)
    new_kv = Unsqueeze(as_float, kv_axes)
    present = Concat <axis = 2> (past, new_kv)
    kv_total = ReduceSum <keepdims = 0> (past)
    kv_sum = Cast <to = 7> (kv_total)
    axis = Constant <value_int = 1> ()
    running = CumSum(ids, axis)
"""
_PAST, _PRESENT = "float[1, 1, p, 1] past", "float[1, 1, t, 1] present"
_OUT = f"float[1, s, {VOCABULARY}] logits"
_KV_IO = {"logits_output": "logits", "kv_inputs": ["past"], "kv_outputs": ["present"]}


def _write(folder, graphs, pipeline):
    folder.mkdir()
    for name, text in graphs.items():
        onnx.save(onnx.parser.parse_model(f"{_HEADER} {name} {text}"), folder / f"{name}.onnx")
        pipeline["models"][name]["filename"] = f"{name}.onnx"
    pipeline["strategy"] = {"kind": "autoregressive", "decoder": "decoder"}
    (folder / "inference_metadata.yaml").write_text(yaml.safe_dump({"pipeline": pipeline}))
    return folder


def hybrid(folder):
    """Scores twice the sum of the ids, once by KV and once by state, plus t + 3 h + 7 w."""
    graphs = {
        "vision_encoder": "(int64[n, 3] image_grid_thw) => (float[n, 3] features) "
        "{ features = Cast <to = 1> (image_grid_thw) }",
        "embedding": "(int64[1, s] input_ids, float[n, 3] features) => (int64[1, s] ids) "
        "{ ids = Identity(input_ids) }",
        "decoder": f"""
            (int64[1, s] ids, int64[3, 1, s] position_ids, {_PAST}, int64[b, 1] state)
            => ({_OUT}, {_PRESENT}, int64[b, 1] new_state) {_CONSTANTS} {{
            {_KV}
            chunk_sum = ReduceSum(ids, one)
            new_state = Add(state, chunk_sum)
            weights = Constant <value = int64[3, 1, 1] {{1, 3, 7}}> ()
            weighted = Mul(position_ids, weights)
            place = ReduceSum <keepdims = 0> (weighted, zero)
            by_state = Add(running, state)
            by_kv = Add(running, kv_sum)
            both = Add(by_state, by_kv)
            score = Add(both, place)
            {_LOGITS} }}""",
    }
    state = {"state_pairs": [{"input": "state", "output": "new_state"}]}
    summaries = {"processor_summaries": ["vision_encoder.image_grid_thw"]}
    pipeline = {
        "models": {
            "vision_encoder": {"type": "vision_encoder"},
            "embedding": {"io": {"token_input": "input_ids"}},
            "decoder": {"io": _KV_IO | state | {"position_ids_input": "position_ids"}},
        },
        "dataflow": [
            {"from": "vision_encoder.features", "to": "embedding.features"},
            {"from": "embedding.ids", "to": "decoder.ids"},
        ],
        "phases": {"embedding": {"run_on": "every_step"}},
        "positions": {"input": "position_ids", "rank": 3, **summaries},
        "vision": {"image_token_id": PLACEHOLDER},
    }
    return _write(folder, graphs, pipeline)


def cross_attending(folder, tokens_a_call="s"):
    """Scores the sum of the ids, plus the sum of the sound where its bool mask is true."""
    graphs = {
        "encoder": f"""(float[1, f] sound, bool[1, f] is_real) => (float[1, 1, f, 1] cross_out)
            {_CONSTANTS} {{
            silence = Constant <value_float = 0.0> ()
            heard = Where(is_real, sound, silence)
            cross_out = Unsqueeze(heard, kv_axes) }}""",
        "decoder": f"""(int64[1, {tokens_a_call}] ids, {_PAST}, float[1, 1, f, 1] cross)
            => ({_OUT}, {_PRESENT}) {_CONSTANTS} {{
            {_KV}
            cross_total = ReduceSum <keepdims = 0> (cross)
            cross_sum = Cast <to = 7> (cross_total)
            by_kv = Add(running, kv_sum)
            score = Add(by_kv, cross_sum)
            {_LOGITS} }}""",
    }
    cross = {"cross_kv_inputs": ["cross"], "cross_kv_outputs": ["cross_out"]}
    models = {
        "encoder": {"type": "audio_encoder"},
        "decoder": {"io": _KV_IO | cross | {"token_input": "ids"}},
    }
    return _write(folder, graphs, {"models": models})


def forgetful(folder):
    """Scores the sum of the ids, and has no KV to remember them by."""
    body = f"axis = Constant <value_int = 1> () score = CumSum(ids, axis) {_LOGITS}"
    graphs = {"decoder": f"(int64[1, s] ids) => ({_OUT}) {{ {body} }}"}
    return _write(folder, graphs, {"models": {"decoder": {"io": {"token_input": "ids"}}}})


def answer(prompt, count, score):
    """`score(tokens so far)` is what the package computes."""
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(score(tokens) % PLACEHOLDER)
    return tokens[len(prompt) :]
