"""LSTM and GRU weights from other frameworks, in one layout. See docs/weights.md."""

from launcher.weights.layout import Cell, Linear, Recurrent, WeightsError
from launcher.weights.loading import load, load_caffe_layers
from launcher.weights.saving import save

__all__ = ["Cell", "Linear", "Recurrent", "WeightsError", "load", "load_caffe_layers", "save"]
