"""The axes along which each operator brings its input's elements together, or reorders them.

An axis that an operator sums up or drops needs no entry, since the output's shape shows that.
Operators go by their type alone, whether they are standard, classical ML or ONNX Runtime's own.
"""

from collections.abc import Iterable, Sequence

from stageline.pipeline.graph.coupling.shapes import Known
from stageline.pipeline.graph.graph import writes
from stageline.pipeline.graph.ir import ir


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


RESHAPES = _names("Flatten Reshape Squeeze Unsqueeze")
FILLS = _names("ConstantOfShape Expand Tile")  # these can make rows that are all alike

# The input that only sets the output's size, and so may hold the number of rows.
SIZE_INPUT = {"ConstantOfShape": 0, "Expand": 1, "Reshape": 1, "Resize": 3, "Slice": 2, "Tile": 1}

ELEMENTWISE = _names(
    """Abs Acos Acosh Add And Asin Asinh Atan Atanh Bernoulli BiasAdd BiasGelu Binarizer BitShift
    BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast CastLike CategoryMapper Ceil Celu Clip Cos Cosh
    DequantizeLinear Div Dropout Elu Equal Erf Exp FastGelu Floor Gelu Greater GreaterOrEqual
    HardSigmoid HardSwish Identity Imputer IsInf IsNaN LabelEncoder LeakyRelu Less LessOrEqual Log
    Max Mean Min Mish Mod Mul Neg Not Or PRelu Pow QLinearAdd QLinearLeakyRelu QLinearMul
    QLinearSigmoid QuantizeLinear QuickGelu RandomNormalLike RandomUniformLike Reciprocal
    RegexFullMatch Relu Round Scaler Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt
    StringConcat Sub Sum Swish Tan Tanh ThresholdedRelu Where Xor"""
)
_SHOWN_BY_SHAPE = _names(
    """ArgMax ArgMin Concat FusedGemm FusedMatMul Gemm GlobalAveragePool GlobalLpPool GlobalMaxPool
    MatMul MatMulInteger MatMulIntegerToFloat MatMulNBits OneHot OneHotEncoder QGemm QLinearConcat
    QLinearGlobalAveragePool QLinearMatMul ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax
    ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Resize Split Transpose Upsample"""
)
_ALL_BUT_THE_FIRST = _names(
    """Attention Conv ConvInteger ConvTranspose DepthToSpace EmbedLayerNormalization FusedConv
    GridSample GroupNormalization LRN MultiHeadAttention Multinomial QLinearConv SpaceToDepth"""
)
_SPATIAL = _names("AveragePool InstanceNormalization LpPool MaxPool QLinearAveragePool")
_ALONG_AXIS = _names(
    """Hardmax LinearClassifier LinearRegressor LogSoftmax LpNormalization Normalizer SVMClassifier
    SVMRegressor SkipLayerNormalization SkipSimplifiedLayerNormalization Softmax TopK TreeEnsemble
    TreeEnsembleClassifier TreeEnsembleRegressor"""
)
_FROM_AXIS = _names("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
_ONE_SCALE = _names("DynamicQuantizeLSTM DynamicQuantizeLinear DynamicQuantizeMatMul QAttention")


def mixes(
    node: ir.Node, inputs: Sequence[Known], position: int, axis: int, opset: int
) -> bool | None:
    """Whether the node combines or reorders that input along that axis. None if unknown."""
    op, attributes = node.op_type, node.attributes
    axes = range(len(inputs[position].shape or ()))

    def given(position: int) -> list[int] | None:
        values = inputs[position].values if position < len(inputs) else None
        return None if values is None else [*map(int, values.flat)]

    def is_among(listed: Iterable[int]) -> bool:
        return any(each % len(axes) == axis for each in listed)

    if attributes.get_string("coordinate_transformation_mode", "") == "tf_crop_and_resize":
        return None  # its region may crop the batch, and stretch that to the same size
    if op in ELEMENTWISE | _SHOWN_BY_SHAPE | RESHAPES | FILLS:
        return False
    if op == "Einsum":
        return _is_summed(attributes.get_string("equation", ""), position, axis, len(axes))
    if op == "Gather":  # its indices may well keep to their own rows
        return None if not position and is_among([attributes.get_int("axis", 0)]) else False
    if position:  # the shapes tie its rows to those of the first input
        return False if inputs[0].shape and mixes(node, inputs, 0, 0, opset) is not None else None
    if op in _ONE_SCALE:
        return True
    if op in _ALL_BUT_THE_FIRST:
        return axis > 0
    if op == "MaxPool" and len(writes(node)) > 1:  # its indices count through the whole batch
        return axis > 1 or None
    if op in _SPATIAL:
        return axis > 1
    if op in ("Hardmax", "LogSoftmax", "Softmax") and opset < 13:
        return axis in axes[attributes.get_int("axis", 1) :]
    if op in _FROM_AXIS:
        return axis in axes[attributes.get_int("axis", -1) :]
    if op in _ALONG_AXIS:
        return is_among([attributes.get_int("axis", -1)])
    if op in ("GRU", "LSTM", "RNN"):
        return axis != 1 - attributes.get_int("layout", 0)
    if op == "BatchNormalization":
        return bool(attributes.get_int("training_mode")) or len(node.outputs) > 1
    if op == "MeanVarianceNormalization":
        return is_among(attributes.get_ints("axes", [0, 2, 3]))
    if op == "Trilu":
        return axis in axes[-2:]
    if op == "CumSum" and (summed := given(1)):
        return is_among(summed)
    if op == "Slice":
        steps = zip(given(3) or axes, given(4) or (), strict=False)
        return is_among(each for each, step in steps if step < 0)
    if op == "Pad" and (pads := attributes.get_ints("pads") or given(1)):
        return is_among(each for each, pad in zip(given(3) or axes, pads, strict=False) if pad)
    return None


def _is_summed(equation: str, position: int, axis: int, rank: int) -> bool:
    terms, arrow, output = equation.replace(" ", "").partition("->")
    term = terms.split(",")[position]
    letter = term.replace("...", "." * (rank - len(term) + 3))[axis]
    return letter not in output if arrow else letter != "." and terms.count(letter) > 1
