"""Convolutions by cuDNN, through its Python front end."""

from collections.abc import Sequence
from functools import lru_cache, partial
from importlib import import_module
from typing import Any

from cuda.pathfinder import load_nvidia_dynamic_lib

from stageline.common.arrays import Shape
from stageline.pipeline.core.backends import Precision
from stageline.pipeline.kernels.steps import Product, Slide
from stageline.pipeline.kernels.tensor import FLOAT, HALF, Tensor
from stageline.pipeline.stages.cuda.stream import Command, CudaStream, address
from stageline.pipeline.stages.gpu.driver import Region, Unsuited

_NO_AXIS = Slide(size=1, window=1, stride=1, dilation=1, before=0, after=0, out=1)
_MAX_PLANS = 1024


class Cudnn:
    """A cuDNN handle on one stream, with its cache of plans."""

    def __init__(self, stream: CudaStream, workspace: Region, precision: Precision) -> None:
        for name in "cudart", "cudnn":  # the front end looks for them only among what is loaded
            load_nvidia_dynamic_lib(name)
        self._cudnn = cudnn = import_module("cudnn")
        self._handle = cudnn.create_handle()
        cudnn.set_stream(handle=self._handle, stream=stream.pointer)
        self._workspace, self._tf32 = workspace, precision == "tf32"
        self._plan = lru_cache(_MAX_PLANS)(self._make_plan)

    def bind(self, product: Product, a: int, b: int, out: int) -> Command:
        assert product.window
        if any(start % 16 for start in (a, b, out)):
            raise Unsuited("cuDNN needs its tensors aligned")
        slides = (_NO_AXIS,) * (len(product.window.slides) == 1) + product.window.slides
        _, groups, _, filters = product.out.shape
        sizes = product.a.shape[0], product.a.shape[-1], groups, groups * filters
        try:
            graph, tensors = self._plan(slides, *sizes, product.a.dtype == HALF)
        except (self._cudnn.cudnnGraphNotSupportedError, RuntimeError, ValueError) as error:
            raise Unsuited(f"cuDNN has no plan for this convolution: {error}") from error
        addresses = dict(zip(tensors, (a, b, out), strict=True))
        return partial(graph.execute, addresses, address(self._workspace), handle=self._handle)

    def _make_plan(
        self,
        slides: Sequence[Slide],
        images: int,
        channels: int,
        groups: int,
        filters: int,
        half: bool,
    ) -> tuple[Any, Sequence[Any]]:
        cudnn, fields = self._cudnn, zip(*slides, strict=True)
        sizes, windows, strides, dilations, before, after, outs = map(list, fields)
        single = cudnn.data_type.FLOAT
        dtype = cudnn.data_type.HALF if half else single
        graph = cudnn.pygraph(
            handle=self._handle,
            io_data_type=dtype,
            intermediate_data_type=single,
            compute_data_type=single,
        )
        image = graph.tensor(**_channels_last((images, channels, *sizes)))
        weights = graph.tensor(**_channels_last((filters, channels // groups, *windows)))
        out = graph.conv_fprop(
            image=image,
            weight=weights,
            pre_padding=before,
            post_padding=after,
            stride=strides,
            dilation=dilations,
        )
        layout = _channels_last((images, filters, *outs))
        out.set_output(True).set_data_type(dtype).set_dim(layout["dim"]).set_stride(
            layout["stride"]
        )
        graph.validate()
        graph.build_operation_graph()
        graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        notes = cudnn.numerical_note
        # A replay is checked bit for bit. And unless told not to, cuDNN rounds float32 to TF32.
        rounding = [] if half or self._tf32 else [notes.TENSOR_CORE, notes.DOWN_CONVERT_INPUTS]
        graph.deselect_numeric_notes([notes.NONDETERMINISTIC, *rounding])
        graph.deselect_workspace_greater_than(self._workspace.size)
        graph.check_support()
        graph.build_plans()
        return graph, (image, weights, out)


def _channels_last(shape: Shape) -> dict[str, list[int]]:
    laid_out = Tensor.empty(FLOAT, shape, (0, *range(2, len(shape)), 1))
    return {"dim": list(shape), "stride": list(laid_out.strides)}
