"""A converted package run by ONNX Runtime alone, as its users would: no greenroom code."""

import numpy as np
import onnxruntime


def open_session(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


class Decoder:
    """One sequence. Each step feeds the last one's `present` back as its past."""

    def __init__(self, path):
        self.session = open_session(path)
        self.length = 0
        self.past = {
            port.name: np.zeros((1, port.shape[1], 0, port.shape[3]), np.float32)
            for port in self.session.get_inputs()
            if port.name.startswith("past_key_values")
        }

    def step(self, **feeds):
        """Logits of [tokens, vocabulary]. The first of `feeds` is [1, tokens, ...]."""
        start = self.length
        self.length += next(iter(feeds.values())).shape[1]
        feeds["attention_mask"] = np.ones((1, self.length), np.int64)
        feeds["position_ids"] = np.arange(start, self.length)[None]
        feeds |= self.past
        used = {port.name: feeds[port.name] for port in self.session.get_inputs()}
        presents = [name.replace("past_key_values", "present") for name in self.past]
        logits, *kv = self.session.run(["logits", *presents], used)
        self.past = dict(zip(self.past, kv, strict=True))
        return logits[0]


class Model:
    """One sequence through a whole package, with or without a vision encoder."""

    def __init__(self, folder):
        self.folder = folder
        self.is_multimodal = (folder / "embedding.onnx").exists()
        self.decoder = Decoder(folder / ("decoder.onnx" if self.is_multimodal else "model.onnx"))
        self.embedding = open_session(folder / "embedding.onnx") if self.is_multimodal else None

    def step(self, tokens, tensors=None):
        """Logits of [tokens, vocabulary]."""
        input_ids = np.array([tokens], np.int64)
        if not self.is_multimodal:
            return self.decoder.step(input_ids=input_ids)
        feeds = {"input_ids": input_ids, "image_features": self._image_features(tensors)}
        return self.decoder.step(inputs_embeds=self.embedding.run(None, feeds)[0])

    def _image_features(self, tensors):
        if not tensors:
            return np.zeros((0, self.embedding.get_outputs()[0].shape[-1]), np.float32)
        pixels = {"pixel_values": tensors["vision_encoder.pixel_values"]}
        return open_session(self.folder / "vision_encoder.onnx").run(None, pixels)[0]


def greedy(folder, input_ids, count, tensors=None):
    """`count` tokens, whether or not one ends the answer. `tensors` is keyed `component.input`."""
    model, answer = Model(folder), []
    while len(answer) < count:
        logits = model.step(answer[-1:]) if answer else model.step(input_ids, tensors)
        answer.append(int(logits[-1].argmax()))
    return answer
