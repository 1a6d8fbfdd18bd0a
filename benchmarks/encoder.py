"""A BERT of all-MiniLM-L6-v2's size in fp16, which gives each text's mean-pooled embedding."""

import numpy as np

VOCABULARY, POSITIONS, LAYERS, WIDTH, HEADS, INNER = 30522, 512, 6, 384, 12, 1536
SHORT = 32  # A short text is padded to this many tokens.

#: Each of a layer's products: its name in transformers, and the widths that it takes and gives.
_PRODUCTS = {
    "q": ("attention.self.query", WIDTH, WIDTH),
    "k": ("attention.self.key", WIDTH, WIDTH),
    "v": ("attention.self.value", WIDTH, WIDTH),
    "mixed": ("attention.output.dense", WIDTH, WIDTH),
    "up": ("intermediate.dense", WIDTH, INNER),
    "down": ("output.dense", INNER, WIDTH),
}


def seeded_weights():
    """With the names and shapes of transformers' ``BertModel``.

    The words outweigh what all texts have in common, so that the embeddings are far apart.
    """
    random = np.random.default_rng(0)

    def normal(*shape, deviation=0.02):
        return (random.standard_normal(shape, np.float32) * deviation).astype(np.float16)

    weights = {
        "embeddings.word_embeddings.weight": normal(VOCABULARY, WIDTH, deviation=0.1),
        "embeddings.position_embeddings.weight": normal(POSITIONS, WIDTH),
    }
    norms = ["embeddings"]
    for layer in (f"encoder.layer.{n}" for n in range(LAYERS)):
        norms += [f"{layer}.attention.output", f"{layer}.output"]
        for name, inward, outward in _PRODUCTS.values():
            weights[f"{layer}.{name}.weight"] = normal(outward, inward)
            weights[f"{layer}.{name}.bias"] = normal(outward, deviation=0.002)
    for name in norms:
        weights[f"{name}.LayerNorm.weight"] = 1 + normal(WIDTH)
        weights[f"{name}.LayerNorm.bias"] = normal(WIDTH, deviation=0.002)
    return weights


def twin():
    """The same model in PyTorch, without the pooling."""
    import torch
    import transformers

    config = transformers.BertConfig(
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        intermediate_size=INNER,
        layer_norm_eps=1e-5,  # This is ONNX's default.
    )
    model = transformers.BertModel(config, add_pooling_layer=False)
    weights = {name: torch.from_numpy(array) for name, array in seeded_weights().items()}
    weights["embeddings.token_type_embeddings.weight"] = torch.zeros(2, WIDTH)
    model.load_state_dict(weights)
    return model.eval().half()


def network():
    """The text of the ONNX graph, and its weights."""
    signature = f"""(int64[rows, length] input_ids, int64[rows, length] attention_mask)
    => (float[rows, {WIDTH}] y)"""
    pooling = f"""hidden = Cast<to = 1>(h{LAYERS})
        flags = Cast<to = 1>(attention_mask)  real = Unsqueeze(flags, third)
        kept = Mul(hidden, real)  total = ReduceSum<keepdims = 0>(kept, second)
        count = ReduceSum(flags, second)  divisor = Max(count, one)  y = Div(total, divisor)"""
    return _network(signature, "input_ids", "attention_mask", pooling)


def unpooled_network():
    """It gives each token's state, for short texts whose padding is the token 0."""
    signature = f"(int64[rows, {SHORT}] x) => (float[rows, {SHORT}, {WIDTH}] y)"
    return _network(signature, "x", "x", f"y = Cast<to = 1>(h{LAYERS})")


def _network(signature, ids, mask, ending):
    text = f"""encoder {signature}
    <int64[1] first = {{0}}, int64[1] second = {{1}}, int64[1] third = {{2}},
     int64[2] middle = {{1, 2}}, int64[4] apart = {{0, 0, {HEADS}, {WIDTH // HEADS}}},
     int64[3] together = {{0, 0, {WIDTH}}}, float one = {{1}}> {{
        size = Shape<start = 1>({ids})
        places = Slice("embeddings.position_embeddings.weight", first, size, first)
        placed = Unsqueeze(places, first)
        words = Gather("embeddings.word_embeddings.weight", {ids})
        embedded = Add(words, placed)
        h0 = {_norm("embedded", "embeddings")}
        keys = Unsqueeze({mask}, middle)  visible = Cast<to = 9>(keys)
        bias = Where(visible, zero, masked)
        {" ".join(map(_layer, range(LAYERS)))}
        {ending}
    }}"""
    scalars = {"zero": 0, "masked": -30000, "scale": (WIDTH // HEADS) ** -0.5}
    return text, {name: np.array(value, np.float16) for name, value in scalars.items()} | {
        name: array.T if name.startswith("encoder") else array  # MatMul has the other order.
        for name, array in seeded_weights().items()
    }


def _norm(x, name):
    return f'LayerNormalization({x}, "{name}.LayerNorm.weight", "{name}.LayerNorm.bias")'


def _layer(n):
    layer = f"encoder.layer.{n}"

    def product(key, x):
        name = f"{layer}.{_PRODUCTS[key][0]}"
        return f"""{key}{n}_product = MatMul({x}, "{name}.weight")
            {key}{n} = Add({key}{n}_product, "{name}.bias")"""

    def heads(key, order):
        return f"""{product(key, f"h{n}")}  {key}{n}_apart = Reshape({key}{n}, apart)
            {key}{n}_heads = Transpose<perm = {order}>({key}{n}_apart)"""

    return f"""
        {heads("q", [0, 2, 1, 3])}  {heads("k", [0, 2, 3, 1])}  {heads("v", [0, 2, 1, 3])}
        scores{n} = MatMul(q{n}_heads, k{n}_heads)  scaled{n} = Mul(scores{n}, scale)
        biased{n} = Add(scaled{n}, bias)  shares{n} = Softmax<axis = -1>(biased{n})
        attended{n} = MatMul(shares{n}, v{n}_heads)
        turned{n} = Transpose<perm = [0, 2, 1, 3]>(attended{n})
        joined{n} = Reshape(turned{n}, together)
        {product("mixed", f"joined{n}")}  sum{n} = Add(mixed{n}, h{n})
        middle{n} = {_norm(f"sum{n}", f"{layer}.attention.output")}
        {product("up", f"middle{n}")}  active{n} = Gelu(up{n})  {product("down", f"active{n}")}
        result{n} = Add(down{n}, middle{n})
        h{n + 1} = {_norm(f"result{n}", f"{layer}.output")}"""
