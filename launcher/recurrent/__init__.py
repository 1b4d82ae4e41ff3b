"""Recurrent models whose layers are placed on tasks. See docs/recurrent.md."""

from launcher.recurrent.leaky import LeakyState
from launcher.recurrent.seq2seq import DecoderState, Seq2Seq
from launcher.recurrent.stack import GRU, LSTM, from_weights

__all__ = ["GRU", "LSTM", "DecoderState", "LeakyState", "Seq2Seq", "from_weights"]
