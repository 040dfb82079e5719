"""From a torch module to an ONNX graph."""

import logging
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fedrobust.compat import offline
from fedrobust.core import __version__
from fedrobust.core.errors import FedRobustError
from fedrobust.core.host import loggers_kept

_LOGGERS = ("torch.onnx", "onnxscript", "onnx_ir")


def to_onnx(
    module: nn.Module, example: Tensor, names: Sequence[str], facts: Mapping[str, object], batch: bool = False
) -> bytes:
    """`names` are the input's and then the outputs'. With `batch`, the input's first axis may have any length."""
    offline.switch_off()
    with warnings.catch_warnings(action="ignore"), loggers_kept(*_LOGGERS):
        for name in _LOGGERS:
            logging.getLogger(name).setLevel(logging.ERROR)
        try:
            program: Any = torch.onnx.export(
                module.eval(),
                (example,),
                input_names=names[:1],
                output_names=names[1:],
                dynamic_shapes=({0: "frames"},) if batch else None,
                dynamo=True,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).partition("\n")[0]
            raise FedRobustError(f"torch cannot write this model as ONNX: {cause}") from error
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    stamp = {"format_version": 1, "fedrobust": __version__, **facts}
    program.model.metadata_props.update({key: str(value) for key, value in stamp.items()})
    return bytes(program.model_proto.SerializeToString())
