"""A model on ONNX Runtime alone, as a second opinion on what TensorRT computes."""

import numpy as np

from trt_async.backends.base import Compute
from trt_async.backends.dry_run.device import DryRunDevice
from trt_async.backends.dry_run.model import DryRunModel
from trt_async.models.conversion import converted
from trt_async.models.files import ModelFile
from trt_async.models.options import LoadOptions


def open_reference(file: ModelFile, options: LoadOptions) -> Compute:
    with converted(file, options, for_cpu=True) as source:
        model = DryRunModel(DryRunDevice(), source, options)
    return lambda inputs: model.compute({n: np.array(x, order="C") for n, x in inputs.items()})
