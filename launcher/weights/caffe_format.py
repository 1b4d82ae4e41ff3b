"""The few fields of Caffe's protobuf messages that we read, so that Caffe need not be installed."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from launcher.weights.layout import Array, WeightsError, parsing

# Each field's number and type. A star marks a repeated one.
_MESSAGES = {
    "Shape": {"dim": (1, "*int64")},
    "Blob": {
        **{name: (number, "int32") for number, name in enumerate(("num", "channels", "height", "width"), 1)},
        "data": (5, "*float"),
        "shape": (7, "Shape"),
        "double_data": (8, "*double"),
    },
    "Convolution": {
        "pad": (3, "*uint32"),
        "stride": (6, "*uint32"),
        "pad_h": (9, "uint32"),
        "pad_w": (10, "uint32"),
        "stride_h": (13, "uint32"),
        "stride_w": (14, "uint32"),
        "dilation": (18, "*uint32"),
    },
    "InnerProduct": {"axis": (5, "int32"), "transpose": (6, "bool")},
    "Concat": {"concat_dim": (1, "uint32"), "axis": (2, "int32")},
    "Input": {"shape": (1, "*Shape")},
    "Layer": {
        "name": (1, "string"),
        "type": (2, "string"),
        "bottom": (3, "*string"),
        "top": (4, "*string"),
        "blobs": (7, "*Blob"),
        "concat": (104, "Concat"),
        "convolution": (106, "Convolution"),
        "inner_product": (117, "InnerProduct"),
        "input": (143, "Input"),
    },
    "OldLayer": {
        "bottom": (2, "*string"),
        "top": (3, "*string"),
        "name": (4, "string"),
        "type": (5, "int32"),
        "blobs": (6, "*Blob"),
        "concat": (9, "Concat"),
        "convolution": (10, "Convolution"),
        "inner_product": (17, "InnerProduct"),
    },
    "Net": {"old_layers": (2, "*OldLayer"), "layers": (100, "*Layer")},
}
_OLD_TYPES = {
    3: "Concat",
    4: "Convolution",
    6: "Dropout",
    8: "Flatten",
    14: "InnerProduct",
    15: "LRN",
    17: "Pooling",
    18: "ReLU",
    19: "Sigmoid",
    22: "Split",
    23: "TanH",
    25: "Eltwise",
}


class Layer(NamedTuple):
    name: str
    type: str
    message: Any

    def blobs(self) -> list[Array]:
        return [
            np.array(blob.data or blob.double_data, np.float32).reshape(
                blob.shape.dim or (blob.num, blob.channels, blob.height, blob.width)
            )
            for blob in self.message.blobs
        ]


def read(path: Path) -> list[Layer]:
    net = _net_class()()
    with parsing():
        net.ParseFromString(path.read_bytes())
    layers = [Layer(each.name, each.type, each) for each in net.layers]
    layers += [
        Layer(each.name, _OLD_TYPES.get(each.type, f"type {each.type}"), each) for each in net.old_layers
    ]
    if not layers:
        raise WeightsError("there are no layers in it; it is truncated, or not a .caffemodel")
    return layers


@functools.cache
def _net_class() -> Any:
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    file = descriptor_pb2.FileDescriptorProto(name="caffe_subset.proto")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for name, (number, kind) in fields.items():
            label, kind = "LABEL_REPEATED" if kind[0] == "*" else "LABEL_OPTIONAL", kind.lstrip("*")
            typed = {"type_name": kind} if kind in _MESSAGES else {"type": f"TYPE_{kind.upper()}"}
            message.field.add(name=name, number=number, label=label, **typed)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Net"))
