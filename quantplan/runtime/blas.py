"""A panel's product by NumPy's BLAS, which has only f32."""

from functools import partial

import numpy as np

from quantplan.runtime.launch import Call, Execute, Panel, Words, host_array

_F32 = np.dtype(np.float32)


def multiply(panel: Panel, tokens: int) -> Call:
    """For a 16-bit type, the workspace has room after the panel for `tokens` rows of activation and of output."""
    return Call(partial(_prepare, panel, tokens))


def _prepare(panel: Panel, tokens: int, word_names: tuple[str, ...], index: int) -> Execute:
    dtype, m, n, k, first, last, transposed = panel
    pick, rows = panel.addresses(word_names), last - first

    @np.errstate(all="ignore")
    def execute(words: Words, stream: int, owners: object) -> None:
        activation, bias, output, workspace, activation_padding, output_padding = pick(words)
        weights = host_array(workspace, _F32, k, rows).T if transposed else host_array(workspace, _F32, rows, k)
        inputs, outputs = (
            host_array(activation, dtype, m, k, activation_padding),
            host_array(output, dtype, m, n, output_padding)[:, first:last],
        )
        for start in range(0, m, tokens or m):
            x, y = inputs[start : start + (tokens or m)], outputs[start : start + (tokens or m)]
            wide_x, wide_y = x, y
            if tokens:
                wide_x = host_array(workspace + weights.nbytes, _F32, *x.shape)
                wide_y = host_array(workspace + weights.nbytes + wide_x.nbytes, _F32, *y.shape)
                wide_x[...] = x
            np.matmul(wide_x, weights.T, out=wide_y)
            if bias:
                wide_y += host_array(bias, dtype, 1, n)[0, first:last]
            if tokens:
                y[...] = wide_y

    return execute
