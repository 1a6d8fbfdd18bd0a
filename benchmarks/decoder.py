"""GPT-2 as an ONNX file with a key-value cache, written without PyTorch.

``python -m benchmarks.decoder PATH`` writes distilgpt2, with its published weights.

Both forms take ``input_ids[batch, length]`` and the caches ``past_key_values.N.key`` and
``.value``. They return the caches as ``present.N.key`` and ``.value``, the last position's
``logits[batch, vocabulary]``, and their argmax, ``next_token[batch, 1]``.

- In the growing form, as common exporters write it, a cache is ``[batch, heads, past, 64]``. The
  model also takes ``position_ids[batch, length]`` and ``attention_mask[batch, total]``.
- In the in-place form a cache is ``[batch, heads, positions, 64]``. The model also takes
  ``position[batch]``, the index at which each row's tokens are written.
"""

import argparse
import json

import numpy as np
import onnx
from onnx import helper

HEAD = 64  # The width of an attention head, in every size of GPT-2.
MASKED = -30000  # This is finite even in fp16, so that a wholly masked row gives no NaN.
STATE = {"past_key_values.*": "present.*"}


def seeded_weights(layers=12, width=768, vocabulary=50257, positions=1024, seed=0):
    """Random weights, with the names of Hugging Face's ``GPT2Model``.

    GPT-2's own initialisation would repeat the last token for ever. Here the layers outweigh the
    embedding and attention is sharp, so the next token depends on the whole context.
    """
    random = np.random.default_rng(seed)

    def normal(*shape, deviation):
        return random.standard_normal(shape, np.float32) * np.float32(deviation)

    weights = {
        "wte.weight": normal(vocabulary, width, deviation=width**-0.5),
        "wpe.weight": normal(positions, width, deviation=width**-0.5),
    }
    products = {
        "attn.c_attn": (width, 3 * width, 1.5),
        "attn.c_proj": (width, width, 0.5),
        "mlp.c_fc": (width, 4 * width, 1),
        "mlp.c_proj": (4 * width, width, 1),
    }
    for layer in range(layers):
        for name, (rows, columns, gain) in products.items():
            matrix = normal(rows, columns, deviation=gain * rows**-0.5)
            # Centring keeps the mean of the activations from favouring the same few tokens.
            weights[f"h.{layer}.{name}.weight"] = matrix - matrix.mean(axis=0)
            weights[f"h.{layer}.{name}.bias"] = normal(columns, deviation=0.02)
    for name in [f"h.{layer}.ln_{n}" for layer in range(layers) for n in (1, 2)] + ["ln_f"]:
        weights[f"{name}.weight"] = 1 + normal(width, deviation=0.1)
        weights[f"{name}.bias"] = normal(width, deviation=0.02)
    return weights


def published_weights(repository="distilbert/distilgpt2"):
    """The fp32 weights of a GPT-2 on the Hugging Face hub, mapped from its safetensors file."""
    import huggingface_hub

    file = np.memmap(huggingface_hub.hf_hub_download(repository, "model.safetensors"), mode="r")
    start = 8 + int.from_bytes(file[:8], "little")
    weights = {}
    for name, entry in json.loads(file[8:start].tobytes()).items():
        if entry.get("dtype") == "F32":
            data = file[start:][slice(*entry["data_offsets"])]
            weights[name.removeprefix("transformer.")] = data.view("<f4").reshape(entry["shape"])
    return weights


def load_options(*, in_place=False, prompt=32, positions=256):
    """The arguments of ``load`` for either form, given the longest prompt and sequence."""
    axes = {"length": (1, 1, prompt)}
    if in_place:
        return {"axes": axes, "state": STATE}
    # TensorRT needs the mask to be as long as the past and the step at all three points.
    axes["past"] = (0, positions // 2 - 1, positions - 1)
    axes["total"] = (1, positions // 2, positions - 1 + prompt)
    return {"axes": axes, "state": STATE, "mask": "attention_mask"}


def step(tokens, position, *, in_place=False):
    """The inputs of one step of a sequence that has ``position`` tokens so far."""
    ids = np.array(tokens, np.int64).reshape(1, -1)
    if in_place:
        return {"input_ids": ids, "position": np.array([position], np.int64)}
    return {"input_ids": ids, "position_ids": np.arange(position, position + ids.size)[None]}


def save_decoder(weights, path, *, in_place=False, dtype=np.float32, positions=256):
    """Write the model. ``positions`` is the length of the in-place form's caches."""
    weights = {name.removeprefix("transformer."): array for name, array in weights.items()}
    graph = _Decoder(weights, np.dtype(dtype), positions if in_place else None).graph()
    opset = helper.make_opsetid("", 24 if in_place else 21)  # TensorScatter is new in 24.
    onnx.save(helper.make_model(graph, ir_version=10, opset_imports=[opset]), path)


class _Decoder:
    """Each method adds nodes to the graph, and returns the name of their result."""

    def __init__(self, weights, dtype, positions):
        self._weights, self._dtype, self._positions = weights, dtype, positions
        self._vocabulary, self._width = weights["wte.weight"].shape
        self._heads = self._width // HEAD
        self._nodes, self._constants, self._inputs, self._outputs = [], [], [], []

    def graph(self):
        ids = self._input("input_ids", np.int64, "batch", "length")
        length = self._node("Gather", self._node("Shape", ids), self._integers(1))
        places, bias = self._places_in_cache(length) if self._positions else self._places(length)
        # Matrix products are faster when the vocabulary is padded to a round number.
        table = np.pad(self._weights["wte.weight"], ((0, -self._vocabulary % 64), (0, 0)))
        table = self._floats(table, "wte.weight")
        x = self._node("Gather", self._weight("wpe.weight"), places)
        x = self._node("Add", self._node("Gather", table, ids), x)
        for layer in range(sum(name.endswith(".ln_1.weight") for name in self._weights)):
            attended = self._attention(self._norm(x, f"h.{layer}.ln_1"), bias, layer)
            x = self._node("Add", x, attended)
            inner = self._linear(self._norm(x, f"h.{layer}.ln_2"), f"h.{layer}.mlp.c_fc")
            inner = self._node("Gelu", inner, approximate="tanh")
            x = self._node("Add", x, self._linear(inner, f"h.{layer}.mlp.c_proj"))
        self._choose(x, table)
        return helper.make_graph(self._nodes, "gpt2", self._inputs, self._outputs, self._constants)

    def _places(self, length):
        """The growing form's positions, and the bias that masks its attention."""
        places = self._input("position_ids", np.int64, "batch", "length")
        mask = self._input("attention_mask", np.int64, "batch", "total")
        total = self._node("Gather", self._node("Shape", mask), self._integers(1))
        queries = self._node("Add", self._range(length), self._node("Sub", total, length))
        causal = self._node("LessOrEqual", self._range(total), self._unsqueeze(queries, 1))
        real = self._node("Cast", self._unsqueeze(mask, 1, 2), to=onnx.TensorProto.BOOL)
        return places, self._bias(self._node("And", real, self._unsqueeze(causal, 0, 1)))

    def _places_in_cache(self, length):
        """The same for the in-place form, where a token sees the cache up to its own position."""
        first = self._unsqueeze(self._input("position", np.int64, "batch"), 1)
        places = self._node("Add", first, self._unsqueeze(self._range(length), 0))
        keys = self._integers(np.arange(self._positions).reshape(1, 1, 1, -1))
        return places, self._bias(self._node("LessOrEqual", keys, self._unsqueeze(places, 1, 3)))

    def _bias(self, visible):
        return self._node("Where", visible, self._floats(0), self._floats(MASKED))

    def _attention(self, x, bias, layer):
        parts = [f"h.{layer}.{part}" for part in ("query", "key", "value")]
        joined = self._linear(x, f"h.{layer}.attn.c_attn")
        self._nodes.append(helper.make_node("Split", [joined], parts, axis=2, num_outputs=3))
        query, key, value = map(self._by_head, parts)
        key, value = self._cache(key, f"{layer}.key"), self._cache(value, f"{layer}.value")
        query = self._node("Mul", query, self._floats(HEAD**-0.5))
        scores = self._node("MatMul", query, self._node("Transpose", key, perm=[0, 1, 3, 2]))
        shares = self._node("Softmax", self._node("Add", scores, bias), axis=-1)
        x = self._node("Transpose", self._node("MatMul", shares, value), perm=[0, 2, 1, 3])
        x = self._node("Reshape", x, self._integers([0, 0, self._width]))
        return self._linear(x, f"h.{layer}.attn.c_proj")

    def _by_head(self, x):
        x = self._node("Reshape", x, self._integers([0, 0, self._heads, HEAD]))
        return self._node("Transpose", x, perm=[0, 2, 1, 3])

    def _cache(self, new, name):
        before = ("batch", self._heads, self._positions or "past", HEAD)
        after = ("batch", self._heads, self._positions or "total", HEAD)
        past = self._input(f"past_key_values.{name}", self._dtype, *before)
        present = self._output(f"present.{name}", self._dtype, *after)
        if self._positions:
            return self._node("TensorScatter", past, new, "position", result=present, axis=2)
        return self._node("Concat", past, new, result=present, axis=2)

    def _choose(self, x, table):
        last = self._node("Slice", x, *map(self._integers, ([-1], [2**31 - 1], [1])))
        last = self._node("Reshape", last, self._integers([0, self._width]))
        padded = self._node("Gemm", self._norm(last, "ln_f"), table, transB=1)
        logits = self._output("logits", self._dtype, "batch", self._vocabulary)
        bounds = map(self._integers, ([0], [self._vocabulary], [1]))
        self._node("Slice", padded, *bounds, result=logits)
        token = self._output("next_token", np.int64, "batch", 1)
        return self._node("ArgMax", logits, result=token, axis=1)

    def _linear(self, x, name):
        product = self._node("MatMul", x, self._weight(f"{name}.weight"))
        return self._node("Add", product, self._weight(f"{name}.bias"))

    def _norm(self, x, name):
        scale, bias = self._weight(f"{name}.weight"), self._weight(f"{name}.bias")
        return self._node("LayerNormalization", x, scale, bias, epsilon=1e-5)

    def _range(self, end):
        return self._node("Range", self._integers(0), end, self._integers(1))

    def _unsqueeze(self, x, *axes):
        return self._node("Unsqueeze", x, self._integers(axes))

    def _node(self, operator, *inputs, result=None, **attributes):
        result = result or f"{operator}_{len(self._nodes)}"
        self._nodes.append(helper.make_node(operator, inputs, [result], **attributes))
        return result

    def _weight(self, name):
        return self._floats(self._weights[name], name)

    def _floats(self, values, name=None):
        return self._constant(np.asarray(values, self._dtype), name)

    def _integers(self, values):
        return self._constant(np.asarray(values, np.int64))

    def _constant(self, array, name=None):
        name = name or f"constant_{len(self._constants)}"
        self._constants.append(onnx.numpy_helper.from_array(array, name))
        return name

    def _input(self, name, dtype, *shape):
        self._inputs.append(_described(name, dtype, shape))
        return name

    def _output(self, name, dtype, *shape):
        self._outputs.append(_described(name, dtype, shape))
        return name


def _described(name, dtype, shape):
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, kind, shape)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Write distilgpt2 as an ONNX file.")
    parser.add_argument("path")
    parser.add_argument("--in-place", action="store_true", help="update the caches in place")
    arguments = parser.parse_args()
    save_decoder(published_weights(), arguments.path, in_place=arguments.in_place)
