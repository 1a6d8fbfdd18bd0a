"""Exports an architecture from ``transformers``, in fp32 and with seeded weights, with no GPU."""

import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np

TEXT = {"input_ids": (None,), "attention_mask": (None,)}


class Architecture(NamedTuple):
    model: str  # The name of its class.
    config: dict
    inputs: dict  # The shape of one row of each input. None is a text's length.

    def module(self):
        """It takes the inputs in order, and gives the first output."""
        import torch
        import transformers

        kind, config, inputs = self

        class First(torch.nn.Module):
            def __init__(self):
                super().__init__()
                model = getattr(transformers, kind)
                self.model = model(model.config_class(**config))

            def forward(self, *tensors):
                return self.model(**dict(zip(inputs, tensors, strict=True)))[0]

        torch.manual_seed(0)
        return First().eval().requires_grad_(False)

    def request(self, random, rows=1, length=16):
        def make(key, shape):
            if key == "input_ids":
                return random.integers(1, self.config.get("vocab_size", 30_000), shape)
            if key == "attention_mask":
                return np.ones(shape, np.int64)
            if key == "token_type_ids":
                return random.integers(0, 2, shape)
            noise = random.standard_normal(shape, np.float32)
            return noise * np.float32(random.uniform(0.2, 2)) + np.float32(random.normal())

        return {
            key: make(key, (rows, *(size or length for size in shape)))
            for key, shape in self.inputs.items()
        }

    def export(self, path, longest):
        """The file appears only when it is whole."""
        import torch

        warnings.simplefilter("ignore")
        batch, length = torch.export.Dim("batch", max=64), torch.export.Dim("length", max=longest)
        axes = [{0: batch} | ({1: length} if None in row else {}) for row in self.inputs.values()]
        example = self.request(np.random.default_rng(0), rows=2)
        torch.onnx.export(
            self.module(),
            tuple(map(torch.from_numpy, example.values())),
            draft := Path(path).with_name(f"draft-{Path(path).name}"),
            input_names=list(self.inputs),
            output_names=["y"],
            dynamic_shapes=(tuple(axes),),
            external_data=False,
            verbose=False,
        )
        draft.rename(path)
