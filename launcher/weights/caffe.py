"""Caffe's LSTM (gates i f o g), convolution and inner-product layers."""

import functools
from pathlib import Path

import numpy as np

from launcher.weights import caffe_format
from launcher.weights.caffe_format import Layer
from launcher.weights.candidates import Candidate
from launcher.weights.layout import Linear, Recurrent, WeightsError, cell, refuse

_KEEPS_CHANNELS = {
    *("AbsVal", "BatchNorm", "Bias", "BNLL", "Crop", "Dropout", "ELU", "Eltwise", "Exp", "Log"),
    *("LRN", "MVN", "Pooling", "Power", "PReLU", "ReLU", "Scale", "Sigmoid", "Split", "Swish", "TanH"),
}
# What a blob is: a feature map with so many channels (negative once it is flattened), 0 for a plain vector,
# or the layer after which that is not known.
Channels = int | Layer


def candidates(path: Path) -> list[Candidate]:
    found = []
    made_by: dict[str, str | None] = {}
    for layer in caffe_format.read(path):
        source = made_by.get(layer.message.bottom[0]) if layer.message.bottom else None
        # Layers work in place, so each overwrites what is known of its tops.
        made_by |= dict.fromkeys(layer.message.top, source if layer.type in ("Split", "Dropout") else None)
        if layer.type == "LSTM":
            found.append(Candidate(layer.name, "lstm", functools.partial(_lstm, layer), source))
            made_by |= dict.fromkeys(layer.message.top[:1], layer.name)
    return found


def _lstm(layer: Layer) -> Recurrent:
    blobs = layer.blobs()
    if len(blobs) == 4:
        raise refuse("a static input")
    if len(blobs) != 3:
        raise refuse(f"{len(blobs)} arrays, where Caffe's own LSTM has 3")
    kernel, bias, recurrent = blobs
    return Recurrent("lstm", ((cell("ifog", kernel.T, recurrent.T, bias),),))


def linear_layers(path: Path) -> dict[str, Linear]:
    found = {}
    channels: dict[str, Channels] = {}
    for layer in caffe_format.read(path):
        below = [channels.get(name, 0) for name in layer.message.bottom]
        made: list[Channels] = [0] * len(layer.message.top)
        if layer.type == "Convolution":
            found[layer.name] = _convolution(layer)
            made = [len(found[layer.name].bias)] * len(made)
        elif layer.type == "InnerProduct":
            found[layer.name] = _inner_product(layer, below[0] if below else 0)
        elif layer.type == "Input":
            made = [shape.dim[1] if len(shape.dim) == 4 else 0 for shape in layer.message.input.shape]
        elif any(below):
            made = [_channels_after(layer, below)] * len(made)
        channels |= zip(layer.message.top, made, strict=False)
    return found


def _channels_after(layer: Layer, below: list[Channels]) -> Channels:
    if layer.type == "Flatten":
        return -below[0] if isinstance(below[0], int) and below[0] > 0 else below[0]
    if layer.type in _KEEPS_CHANNELS:
        return below[0]
    concat = layer.message.concat
    on_channels = all(getattr(concat, name) == 1 for name in ("axis", "concat_dim") if concat.HasField(name))
    counts = [count for count in below if isinstance(count, int) and count > 0]
    return sum(counts) if layer.type == "Concat" and on_channels and len(counts) == len(below) else layer


def _convolution(layer: Layer) -> Linear:
    kernel, *bias = layer.blobs()
    settings, rank = layer.message.convolution, kernel.ndim - 2

    def per_axis(name: str, default: int) -> tuple[int, ...]:
        if name != "dilation" and (settings.HasField(f"{name}_h") or settings.HasField(f"{name}_w")):
            return getattr(settings, f"{name}_h"), getattr(settings, f"{name}_w")
        values = tuple(getattr(settings, name)) or (default,)
        return values * rank if len(values) == 1 else values

    return Linear(
        np.ascontiguousarray(kernel.transpose(*range(2, kernel.ndim), 1, 0)),
        bias[0].ravel() if bias else np.zeros(len(kernel), np.float32),
        per_axis("stride", 1),
        per_axis("pad", 0),
        per_axis("dilation", 1),
    )


def _inner_product(layer: Layer, channels: Channels) -> Linear:
    kernel, *bias = layer.blobs()
    settings = layer.message.inner_product
    kernel = np.asarray(kernel.reshape(kernel.shape[-2:]))
    kernel = kernel if settings.transpose else kernel.T
    if isinstance(channels, Layer):
        raise WeightsError(
            f"cannot tell the order of {layer.name!r}'s inputs after {channels.name!r} ({channels.type})"
        )
    if channels and settings.HasField("axis") and settings.axis != 1:
        raise WeightsError(
            f"{layer.name!r} flattens a feature map from axis {settings.axis}, not from its channels"
        )
    if channels:  # Caffe flattens a map as channel, row, column, and TensorFlow as row, column, channel.
        kernel = kernel.reshape(abs(channels), -1, kernel.shape[1]).swapaxes(0, 1).reshape(kernel.shape)
    return Linear(
        np.ascontiguousarray(kernel), bias[0].ravel() if bias else np.zeros(kernel.shape[1], np.float32)
    )
