"""Exports a Whisper or T5 model so that sequences at different positions can share a batch.

    pip install torch transformers onnxscript
    python examples/encoder_decoders/export.py openai/whisper-tiny whisper-tiny

It writes the tokeniser and two models to the folder:

- ``encoder.onnx`` takes Whisper's ``input_features``, or T5's ``input_ids`` and ``attention_mask``.
  It returns the keys and values for cross-attention as ``cross.*``, with ``cross.mask`` for T5.
- ``decoder.onnx`` takes ``input_ids``, ``position_ids``, ``attention_mask``, ``past.*`` and
  ``cross.*``. It returns ``present.*``, and the likeliest token as ``next``.

The layers are the model's own, but attention is written out here. That keeps the graph free of
branches, and independent of how transformers builds its masks and caches.
"""

import argparse
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers

MASKED = -30_000  # This is finite in fp16 even with a score added, so no mask can cause a NaN.
PARTS = ("key", "value")


def hiding(hidden, like):
    """A bias that rules out the scores where ``hidden`` is true."""
    return hidden.to(like.dtype) * MASKED


@dataclass
class Attention:
    norm: torch.nn.Module
    query: torch.nn.Module
    key: torch.nn.Module
    value: torch.nn.Module
    out: torch.nn.Module
    width: int  # Of one head.
    scale: float

    def by_head(self, x):
        return x.unflatten(2, (x.shape[2] // self.width, self.width)).transpose(1, 2)

    def keys_and_values(self, x):
        return self.by_head(self.key(x)), self.by_head(self.value(x))

    def attend(self, x, keys, values, bias):
        scores = self.by_head(self.query(self.norm(x)) * self.scale) @ keys.transpose(2, 3)
        shares = (scores if bias is None else scores + bias).softmax(3)
        return x + self.out((shares @ values).transpose(1, 2).flatten(2))

    def attend_to_itself(self, x, bias):
        return self.attend(x, *self.keys_and_values(self.norm(x)), bias)


class Whisper:
    def __init__(self, model):
        self.encoder, self.decoder = model.model.encoder, model.model.decoder
        self.head = model.proj_out
        self.layers = [self.parts(layer) for layer in self.decoder.layers]
        config, generation = model.config, model.generation_config
        features = torch.zeros(2, config.num_mel_bins, 2 * config.max_source_positions)
        self.example = {"input_features": features.to(model.dtype)}
        self.axes = {"input_features": {0: "batch"}}

        def suppressing(tokens):
            tokens = torch.tensor(tokens or [], dtype=torch.int64)
            return hiding(torch.isin(torch.arange(config.vocab_size), tokens), model)

        self.never = suppressing(generation.suppress_tokens)
        self.not_first = suppressing(generation.begin_suppress_tokens)
        self.end_of_prompt = generation.no_timestamps_token_id

    @staticmethod
    def parts(layer):
        """A layer's self-attention, any cross-attention, and its feed-forward part."""

        def attention(name):
            if each := getattr(layer, name, None):
                linears = each.q_proj, each.k_proj, each.v_proj, each.out_proj
                norm = getattr(layer, f"{name}_layer_norm")
                return Attention(norm, *linears, each.head_dim, each.scaling)
            return None

        def feed_forward(x):
            return x + layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(x))))

        return attention("self_attn"), attention("encoder_attn"), feed_forward

    def encode(self, input_features):
        encoder, gelu = self.encoder, torch.nn.functional.gelu
        x = gelu(encoder.conv2(gelu(encoder.conv1(input_features))))
        x = x.transpose(1, 2) + encoder.embed_positions.weight
        for own, _, feed_forward in map(self.parts, encoder.layers):
            x = feed_forward(own.attend_to_itself(x, None))
        return encoder.layer_norm(x), {}

    def embed(self, ids, positions, bias):
        places = torch.nn.functional.embedding(positions, self.decoder.embed_positions.weight)
        return self.decoder.embed_tokens(ids) + places, bias

    def scores(self, x, token):
        scores = self.head(self.decoder.layer_norm(x)) + self.never
        return torch.where(token == self.end_of_prompt, scores + self.not_first, scores)


class T5:
    def __init__(self, model):
        self.encoder, self.decoder, self.head = model.encoder, model.decoder, model.lm_head
        self.layers = [self.parts(block) for block in self.decoder.block]
        ids = torch.ones(2, 7, dtype=torch.int64)
        self.example = {"input_ids": ids, "attention_mask": ids.clone()}
        self.axes = {name: {0: "batch", 1: "source"} for name in self.example}
        self.encoder_bias = self.relative_bias(self.encoder)
        self.decoder_bias = self.relative_bias(self.decoder)

    @staticmethod
    def parts(block):
        def attention(layer, each):
            linears = each.q, each.k, each.v, each.o
            return Attention(layer.layer_norm, *linears, each.key_value_proj_dim, 1)

        own, *rest, feed_forward = block.layer
        cross = attention(rest[0], rest[0].EncDecAttention) if rest else None
        return attention(own, own.SelfAttention), cross, feed_forward

    @staticmethod
    def relative_bias(stack):
        """A function that gives the bias for each distance from a query forward to a key.

        It uses a table, because a logarithm in the graph might round a distance to another bucket.
        """
        attention = stack.block[0].layer[0].SelfAttention
        far = attention.relative_attention_max_distance  # The bias is constant beyond this.
        table = attention.compute_bias(far + 1, 2 * far + 1)[0, :, far].T.contiguous()

        def bias(distances):
            rows = distances.clamp(-far, far) + far
            return torch.nn.functional.embedding(rows, table).permute(0, 3, 1, 2)

        return bias

    def encode(self, input_ids, attention_mask):
        x, places = self.encoder.embed_tokens(input_ids), torch.arange(input_ids.shape[1])
        bias = self.encoder_bias(places[None, None] - places[None, :, None])
        bias = bias + hiding(attention_mask[:, None, None] == 0, x)
        for own, _, feed_forward in map(self.parts, self.encoder.block):
            x = feed_forward(own.attend_to_itself(x, bias))
        return self.encoder.final_layer_norm(x), {"cross.mask": attention_mask.clamp(max=1)}

    def embed(self, ids, positions, bias):
        # The keys' positions are counted back from the newest, so padding on the left moves none.
        total = bias.shape[3]
        keys = positions[:, -1:] + torch.arange(total) - (total - 1)
        distances = keys[:, None] - positions[:, :, None]
        return self.decoder.embed_tokens(ids), bias + self.decoder_bias(distances)

    def scores(self, x, token):
        # Some versions of T5 scale these down, which cannot change the greatest.
        return self.head(self.decoder.final_layer_norm(x))


FAMILIES = {"whisper": Whisper, "t5": T5}


def encode(family, inputs):
    x, outputs = family.encode(**inputs)
    for n, (_, cross, _) in enumerate(family.layers):
        outputs[f"cross.{n}.key"], outputs[f"cross.{n}.value"] = cross.keys_and_values(x)
    return outputs


def decode(family, inputs):
    ids, mask, like = inputs["input_ids"], inputs["attention_mask"], inputs["past.0.key"]
    keys = torch.arange(mask.shape[1])
    queries = torch.arange(ids.shape[1]) + (mask.shape[1] - ids.shape[1])
    bias = hiding((mask[:, None, None] == 0) | (keys > queries[:, None]), like)
    x, bias = family.embed(ids, inputs["position_ids"], bias)
    cross_bias, presents = None, {}
    if "cross.mask" in inputs:
        cross_bias = hiding(inputs["cross.mask"][:, None, None] == 0, like)
    for n, (own, cross, feed_forward) in enumerate(family.layers):
        for part, new in zip(PARTS, own.keys_and_values(own.norm(x)), strict=True):
            presents[f"present.{n}.{part}"] = torch.cat([inputs[f"past.{n}.{part}"], new], 2)
        x = own.attend(x, *(presents[f"present.{n}.{part}"] for part in PARTS), bias)
        x = cross.attend(x, *(inputs[f"cross.{n}.{part}"] for part in PARTS), cross_bias)
        x = feed_forward(x)
    return {"next": family.scores(x[:, -1], ids[:, -1:]).argmax(1, keepdim=True)} | presents


def save(model, function, example, axes, path):
    """Export a function from one dictionary of tensors to another, and return its outputs."""

    class Graph(torch.nn.Module):
        def forward(self, tensors):
            return tuple(function(dict(zip(example, tensors, strict=True))).values())

    graph, outputs = Graph().eval(), function(example)
    graph.model = model  # This gives the weights their names.
    torch.onnx.export(
        graph,
        (list(example.values()),),
        path,
        input_names=list(example),
        output_names=list(outputs),
        dynamic_shapes=([axes[name] for name in example],),
        opset_version=18,
        external_data=False,  # Weights of more than 2 GB go in a second file even so.
        verbose=False,
    )
    return outputs


@torch.no_grad()
def export(model, folder):
    """Write ``encoder.onnx`` and ``decoder.onnx``, in the type of a model that is on the CPU."""
    family, folder = FAMILIES[model.config.model_type](model.eval()), Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    encoder, decoder = folder / "encoder.onnx", folder / "decoder.onnx"
    cross = save(model, lambda x: encode(family, x), family.example, family.axes, encoder)

    # The exporter would take a size of 0 or 1 for a constant, so these are all greater.
    sizes = {"input_ids": 3, "position_ids": 3, "attention_mask": 8}
    example = {name: torch.ones(2, size, dtype=torch.int64) for name, size in sizes.items()}
    axes = {name: {0: "batch", 1: "length"} for name in sizes}
    axes["attention_mask"][1] = "total"
    for name, x in cross.items():
        example[name], axes[name] = x.contiguous(), {0: "batch"}
        if "cross.mask" in cross:
            axes[name][1 if name == "cross.mask" else 2] = "source"
        if name != "cross.mask":
            past = name.replace("cross", "past")
            example[past], axes[past] = x[:, :, :5].contiguous(), {0: "batch", 2: "past"}
    save(model, lambda x: decode(family, x), example, axes, decoder)


def main():
    parser = argparse.ArgumentParser(description="Export a Whisper or T5 model to ONNX.")
    parser.add_argument("name", help="a model on the Hugging Face hub, or its folder")
    parser.add_argument("folder", help="where to write the files")
    parser.add_argument("--fp16", action="store_true", help="halve the weights and the caches")
    arguments = parser.parse_args()
    kind = transformers.AutoConfig.from_pretrained(arguments.name).model_type
    if kind not in FAMILIES:
        parser.error(f"{arguments.name} is a {kind} model, not Whisper or T5")
    loader = {
        "whisper": transformers.WhisperForConditionalGeneration,
        "t5": transformers.T5ForConditionalGeneration,
    }[kind]
    warnings.filterwarnings("ignore", "# The axis name")  # Axes share their names on purpose.
    model = loader.from_pretrained(arguments.name, dtype=torch.float32)
    export(model.half() if arguments.fp16 else model, arguments.folder)
    transformers.AutoProcessor.from_pretrained(arguments.name).save_pretrained(arguments.folder)


if __name__ == "__main__":
    main()
