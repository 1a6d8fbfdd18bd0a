"""Models in ONNX's text form. Each function gives the text of a graph, and its seeded weights."""

import numpy as np

ITEMS = 50_000  # Rows in each of the recommender's tables.

#: The recommender's inputs, each with its type and width. Most rows are no multiple of 16 bytes.
FEATURES = {
    "user": ("int64", 1),
    "item": ("int64", 1),
    "shop": ("int32", 1),
    "tags": ("int32", 3),
    "words": ("int32", 7),
    "history": ("int64", 19),
    "counts": ("float", 13),
    "price": ("float", 1),
    "place": ("float16", 3),
    "profile": ("float16", 37),
    "hours": ("uint8", 5),
    "flags": ("bool", 11),
}

#: The kernel and the stride of each of the speech model's convolutions, which have no padding.
SPEECH_LAYERS = ((10, 5), (8, 4), (4, 4), (4, 4))


def save(text, weights, path):
    import onnx

    graph = onnx.parser.parse_graph(text)
    graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in weights.items())
    opset = onnx.helper.make_opsetid("", 21)
    onnx.save(onnx.helper.make_model(graph, ir_version=10, opset_imports=[opset]), path)


def _filters(shapes, dtype):
    """He's initialisation, which keeps the activations near 1."""
    random = np.random.default_rng(0)
    return {
        name: random.normal(0, (2 / np.prod(shape[1:])) ** 0.5, shape).astype(dtype)
        for name, shape in shapes.items()
    }


def tail():
    """A second small perceptron, 16→256→16, which takes the first one's output."""
    text = """tail (float[8, 16] x) => (float[8, 16] y) {
        hidden = MatMul(x, w1)  active = Relu(hidden)  y = MatMul(active, w2) }"""
    return text, {
        name: np.random.default_rng(0).standard_normal(shape, np.float32) / 16
        for name, shape in {"w1": (16, 256), "w2": (256, 16)}.items()
    }


def slow():
    """Several milliseconds of matrix products, with next to nothing to copy."""
    steps = " ".join(f"p{i} = MatMul(h{i}, w) h{i + 1} = Tanh(p{i})" for i in range(7))
    text = f"""slow (float[4096, 1] x) => (float[1, 1] y) {{
        h0 = Mul(x, w) {steps} y = ReduceMean(h7) }}"""
    return text, {"w": np.random.default_rng(0).standard_normal((4096, 4096), np.float32) / 64}


def detector():
    """Ten small convolutions in fp16, between the input and the output of a YOLO model."""
    layers = ((3, 16, 2), (16, 32, 2), (32, 64, 2), (64, 64, 1), (64, 128, 2), (128, 128, 1))
    shapes, steps = {}, []
    for n, (inward, outward, stride) in enumerate([*layers, (128, 128, 2)]):
        shapes[f"w{n}"] = (outward, inward, 3, 3)
        conv = f"Conv<pads = [1, 1, 1, 1], strides = [{stride}, {stride}]>"
        steps.append(f"c{n} = {conv}(h{n}, w{n})  h{n + 1} = Relu(c{n})")
    for n, channels in ((4, 64), (6, 128), (7, 128)):  # These have 80, 40 and 20 cells a side.
        shapes[f"head{n}"] = (84, channels, 1, 1)
        steps.append(f"grid{n} = Conv(h{n}, head{n})  cells{n} = Reshape(grid{n}, flat)")
    text = f"""detector (uint8[rows, 640, 640, 3] x) => (float[rows, 84, 8400] y)
    <int64[3] flat = {{0, 84, -1}}> {{
        pixels = Cast<to = 10>(x)  scaled = Mul(pixels, scale)
        h0 = Transpose<perm = [0, 3, 1, 2]>(scaled)
        {" ".join(steps)}
        cells = Concat<axis = 2>(cells4, cells6, cells7)  y = Cast<to = 1>(cells)
    }}"""
    return text, _filters(shapes, np.float16) | {"scale": np.array(1 / 255, np.float16)}


def upscaler():
    """Three convolutions in fp16, which double the size of a frame."""
    text = """upscaler (float16[1, 3, 540, 960] x) => (float16[1, 3, 1080, 1920] y) {
        c0 = Conv<pads = [1, 1, 1, 1]>(x, w0)  h1 = Relu(c0)
        c1 = Conv<pads = [1, 1, 1, 1]>(h1, w1)  h2 = Relu(c1)
        c2 = Conv<pads = [1, 1, 1, 1]>(h2, w2)  y = DepthToSpace<blocksize = 2, mode = "CRD">(c2)
    }"""
    shapes = {"w0": (16, 3, 3, 3), "w1": (16, 16, 3, 3), "w2": (12, 16, 3, 3)}
    return text, _filters(shapes, np.float16)


def recommender():
    """Embedding tables and a perceptron, which give three scores for each candidate."""
    random, tables, steps, width = np.random.default_rng(1), {}, [], 0
    for name, (kind, size) in FEATURES.items():
        if kind.startswith("int"):
            tables[f"{name}_table"] = random.standard_normal((ITEMS, 16), np.float32)
            steps.append(f"""{name}_rows = Gather({name}_table, {name})
                {name}_part = ReduceMean<keepdims = 0>({name}_rows, second)""")
            width += 16
        else:
            steps.append(f"""{name}_floats = Cast<to = 1>({name})
                {name}_part = Tanh({name}_floats)""")
            width += size
    inputs = ", ".join(f"{kind}[rows, {size}] {name}" for name, (kind, size) in FEATURES.items())
    text = f"""recommender ({inputs}) => (float[rows, 3] y) <int64[1] second = {{1}}> {{
        {" ".join(steps)}
        h0 = Concat<axis = 1>({", ".join(f"{name}_part" for name in FEATURES)})
        p0 = Gemm<transB = 1>(h0, w0)  h1 = Relu(p0)  p1 = Gemm<transB = 1>(h1, w1)  h2 = Relu(p1)
        p2 = Gemm<transB = 1>(h2, w2)  y = Sigmoid(p2)
    }}"""
    shapes = {"w0": (256, width), "w1": (128, 256), "w2": (3, 128)}
    return text, tables | _filters(shapes, np.float32)


def speech():
    """The front of a speech model, in fp16: 29 scores for every 320 samples."""
    shapes, steps = {}, []
    for n, (kernel, stride) in enumerate(SPEECH_LAYERS):
        shapes[f"w{n}"] = (64, 64 if n else 1, kernel)
        steps.append(f"c{n} = Conv<strides = [{stride}]>(h{n}, w{n})  h{n + 1} = Relu(c{n})")
    text = f"""speech (float[rows, samples] x) => (float[rows, frames, 29] y)
    <int64[1] second = {{1}}> {{
        halves = Cast<to = 10>(x)  h0 = Unsqueeze(halves, second)
        {" ".join(steps)}
        scores = Conv(h{len(steps)}, head)  turned = Transpose<perm = [0, 2, 1]>(scores)
        y = Cast<to = 1>(turned)
    }}"""
    return text, _filters(shapes | {"head": (29, 64, 1)}, np.float16)


def speech_frames(samples):
    for kernel, stride in SPEECH_LAYERS:
        samples = (samples - kernel) // stride + 1
    return samples
