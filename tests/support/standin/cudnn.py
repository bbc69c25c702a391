"""A stand-in for the part of cuDNN's front end that Stageline calls, in NumPy."""

import ctypes
from types import SimpleNamespace

import numpy as np
from cupy.cuda import streams

data_type = SimpleNamespace(FLOAT=np.dtype("float32"), HALF=np.dtype("float16"))
heur_mode = SimpleNamespace(A=0, FALLBACK=1)
numerical_note = SimpleNamespace(TENSOR_CORE=0, DOWN_CONVERT_INPUTS=1, NONDETERMINISTIC=2)


class cudnnGraphNotSupportedError(Exception):
    """The refusal of a graph."""


def create_handle():
    return SimpleNamespace()


def set_stream(*, handle, stream):
    handle.stream = streams[stream]


class Tensor:
    """A description of a tensor."""

    def __init__(self, **fields):
        vars(self).update(fields)

    def __getattr__(self, setter):
        return lambda value: vars(self).update({setter.removeprefix("set_"): value}) or self

    def at(self, address):
        assert type(address) is int, "anything else is taken for a DLPack object"
        size = self.data_type.itemsize
        memory = (ctypes.c_char * int(np.prod(self.dim) * size)).from_address(address)
        return np.ndarray(self.dim, self.data_type, memory, 0, np.multiply(self.stride, size))


class pygraph:
    """A graph of operations."""

    def __init__(self, *, handle, io_data_type, intermediate_data_type, compute_data_type):
        self._type, self._tf32 = io_data_type, True

    def tensor(self, *, dim, stride):
        return Tensor(dim=dim, stride=stride, data_type=self._type)

    def conv_fprop(self, *, image, weight, pre_padding, post_padding, stride, dilation):
        self._tensors = image, weight, Tensor()
        self._window = list(zip(pre_padding, post_padding, strict=True)), stride, dilation
        return self._tensors[2]

    def deselect_numeric_notes(self, notes):
        self._tf32 = numerical_note.TENSOR_CORE not in notes

    def _accept(self, *_):
        pass

    validate = build_operation_graph = create_execution_plans = _accept
    deselect_workspace_greater_than = check_support = build_plans = _accept

    def execute(self, addresses, workspace, *, handle):
        arrays = [tensor.at(addresses[tensor]) for tensor in self._tensors]
        handle.stream.enqueue(lambda: self._convolve(*arrays))

    def _convolve(self, image, weights, out):
        pads, strides, dilations = self._window
        image, weights = image.astype(np.float32), weights.astype(np.float32)
        if self._tf32:
            image = (image.view(np.int32) >> 13 << 13).view(np.float32)
        groups, total = image.shape[1] // weights.shape[1], 0
        image = np.pad(image, [(0, 0), (0, 0), *pads])
        for tap in np.ndindex(weights.shape[2:]):
            axes = zip(tap, dilations, strides, out.shape[2:], strict=True)
            under = image[..., *(slice(t * d, t * d + s * (n - 1) + 1, s) for t, d, s, n in axes)]
            under = under.reshape(len(image), groups, weights.shape[1], -1)
            total = total + weights[..., *tap].reshape(groups, -1, weights.shape[1]) @ under
        out[...] = total.reshape(out.shape)
