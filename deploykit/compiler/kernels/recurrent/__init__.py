"""Kernels that loop over the steps of an RNN, a GRU or an LSTM."""
