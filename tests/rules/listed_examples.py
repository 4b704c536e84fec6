"""Examples for operators that a schema cannot supply, and for forms that ONNX's cases lack."""

from collections import defaultdict

import numpy as np

LISTED = defaultdict(list)
_rng = np.random.default_rng(0)


def add(names, *inputs, domain="", **attributes):
    """`outputs` is their number."""
    for name in names.split():
        LISTED[domain + name].append((inputs, attributes))


def contrib(names, *inputs, **attributes):
    add(names, *inputs, domain="com.microsoft::", **attributes)


def ml(names, *inputs, **attributes):
    add(names, *inputs, domain="ai.onnx.ml::", **attributes)


def f(*shape):
    return np.asarray(_rng.normal(size=shape), "f4")


def n(limit, *shape, dtype="i8"):
    return np.asarray(_rng.integers(0, limit, shape), dtype)


def u(*shape):
    return n(256, *shape, dtype="u1")


def values(count):
    return f(count).tolist()


Q = np.array(0.05, "f4"), np.array(120, "u1")  # a scale and a zero point
WIDE = np.array(2, "f4"), np.array(120, "u1")

add("MatMul", f(2, 1, 3, 4), f(5, 4, 6))
add("MatMul", f(4), f(2, 4, 3))
add("MatMul", f(2, 3, 4), f(4))
add("PRelu", f(2, 3, 4), f(3, 1))
add("MatMulInteger", u(2, 3, 4), u(4, 5), u(), u(5))
add("QLinearMatMul", u(2, 3, 4), *Q, u(4, 5), *Q, *WIDE)
add("QLinearMatMul", u(2, 3, 4), *Q, u(2, 4, 5), *Q, *WIDE)
add("QLinearMatMul", u(2, 3, 4), *Q, u(4, 5), np.abs(f(5)) / 20, u(5), *WIDE)
add("MatMulInteger", u(2, 3, 4), u(2, 4, 5), u(), u())
add("GatherElements", f(4, 5, 6), n(5, 3, 7, 6), axis=1)
add("GatherND", f(2, 4, 5), n(4, 2, 3, 1), batch_dims=1)
add("ScatterElements", f(4, 5, 6), n(5, 3, 1, 6), f(3, 1, 6), axis=1)
add("Einsum", f(2, 3, 3, 4), f(4, 5), equation="...iij,jk")
add("Einsum", f(2, 1, 4), f(2, 3, 4), equation="bij,bij->bi")
add("LayerNormalization", f(2, 3, 4), f(3, 4), f(2, 1, 4), outputs=3)
add("RMSNormalization SimplifiedLayerNormalization", f(2, 3, 4), f(4))
add("RMSNormalization SimplifiedLayerNormalization", f(2, 3, 4), f(3, 4), axis=1)
add(
    "MaxRoiPool",
    f(2, 3, 6, 6),
    np.array([[0, 0, 0, 4, 4], [1, 1, 2, 5, 5]], "f4"),
    pooled_shape=[2, 2],
)
add("ortkv::Attention", f(2, 2, 3, 4), f(2, 2, 5, 4), f(2, 2, 5, 6), f(2, 1, 3, 5))
add("ortkv::Attention", f(2, 4, 3, 4), f(2, 2, 5, 4), f(2, 2, 5, 6))
add("ortkv::Attention", f(2, 4, 3, 4), f(2, 1, 5, 4), f(2, 1, 5, 6))
add("Attention", f(2, 2, 3, 4), f(2, 2, 5, 4), f(2, 2, 5, 6), softcap=2.0)
add("Attention", f(2, 2, 5, 4), f(2, 2, 5, 4), f(2, 2, 5, 6), left_window_size=1)
add("Attention", f(2, 2, 5, 4), f(2, 2, 5, 4), f(2, 2, 5, 6), right_window_size=1)
add("Resize", f(2, 3, 4, 5), None, np.array([1, 1, 1, 2], "f4"), mode="linear")
add(
    "Resize",
    f(2, 3, 4, 5),
    None,
    np.array([1, 1, 1, 2], "f4"),
    mode="cubic",
    coordinate_transformation_mode="pytorch_half_pixel",
)
for window in ({}, {"pads": [1, 0, 0, 0]}, {"strides": [2, 1]}, {"auto_pad": "SAME_UPPER"}):
    add("Conv ConvTranspose", f(2, 3, 4, 5), f(3, 3, 1, 2), f(3), **window)
    add("ConvInteger", u(2, 3, 4, 5), u(3, 3, 1, 2), **window)
    add("QLinearConv", u(2, 3, 4, 5), *Q, u(3, 3, 1, 2), *Q, *WIDE, **window)
    add("AveragePool LpPool MaxPool", f(2, 3, 4, 5), kernel_shape=[1, 2], **window)
    contrib("FusedConv", f(2, 3, 4, 5), f(3, 3, 1, 2), f(3), activation="Tanh", **window)
add("Conv", f(2, 4, 5), f(6, 2, 1), group=2)
add("LpPool MaxPool", f(2, 3, 4, 5), kernel_shape=[2, 2], pads=[1, 1, 0, 0])

contrib("FusedConv", f(2, 3, 5), f(4, 3, 1), f(4), f(2, 4, 5), activation="Tanh")
contrib("BiasGelu FastGelu", f(2, 3, 4), f(4))
contrib("QLinearAdd QLinearMul", u(2, 3, 4), *Q, u(3, 1), *Q, *Q)
contrib("QLinearWhere", f(2, 3, 1) > 0, u(2, 3, 4), *Q, u(3, 4), *Q, *Q)
contrib("QLinearLeakyRelu QLinearSigmoid", u(2, 3, 4), *Q, *Q)
for axis, opset in ((1, 13), (1, 11), (-1, 11)):
    contrib(
        "QLinearSoftmax",
        u(2, 3, 4),
        *Q,
        np.array(1 / 256, "f4"),
        n(1, dtype="u1"),
        axis=axis,
        opset=opset,
    )
for last in (0, 1):
    image = u(2, 3, 4, 5), *Q, *Q
    contrib("QLinearAveragePool", *image, kernel_shape=[2, 2], channels_last=last)
    contrib("QLinearGlobalAveragePool", *image, channels_last=last)
for scale in (Q, (np.abs(f(3)) / 20, u(3))):
    contrib("QuantizeLinear", f(2, 3, 4), *scale, axis=1)
    contrib("DequantizeLinear", u(2, 3, 4), *scale, axis=1)
contrib("GatherBlockQuantized", u(5, 32), n(5, 2, 3), f(5, 2), bits=8, block_size=16)
contrib("MatMulInteger16", n(99, 2, 3, 4, dtype="i2"), n(99, 2, 4, 5, dtype="i2"))
contrib("MatMulIntegerToFloat", u(2, 3, 4), u(4, 5), f(1), f(5), u(1), u(5), f(5))
contrib("MatMulIntegerToFloat", u(2, 3, 4), u(2, 4, 5), f(1), f(1), u(1), u(1))
contrib("MatMulNBits", f(2, 3, 16), u(5, 1, 8), f(5), K=16, N=5, bits=4, block_size=16)
contrib("MatMulBnb4", f(2, 3, 16), u(40), f(5), K=16, N=5, block_size=16, quant_type=1)
for flags in ({}, {"transA": 1}, {"transB": 1}):
    contrib("FusedMatMul TransposeMatMul", f(2, 4, 4), f(2, 4, 4), **flags)
    contrib("FusedGemm", f(4, 4), f(4, 4), f(4, 1), activation="Tanh", **flags)
    contrib("QGemm", u(4, 4), *Q, u(4, 4), *Q, n(999, 4, 4, dtype="i4"), **flags)
contrib("CDist", f(3, 4), f(5, 4), metric="sqeuclidean")
contrib("Inverse", f(2, 3, 4, 4))
for tokens in (f(5, 4), f(1, 5, 4)):
    contrib(
        "MoE",
        tokens,
        f(5, 3),
        f(3, 16, 4),
        None,
        f(3, 4, 8),
        k=2,
        activation_type="swiglu",
        swiglu_fusion=1,
    )
for causal in (0, 1):
    contrib("MultiHeadAttention", *f(3, 2, 5, 8), num_heads=2, unidirectional=causal)
for x in (f(2, 3, 8), f(2, 5, 3, 4)):
    contrib("RotaryEmbedding", x, n(9, 2, 3), f(9, 2), f(9, 2))
contrib("SkipLayerNormalization SkipSimplifiedLayerNormalization", f(2, 3, 4), f(2, 3, 4), f(4))
contrib("GridSample", f(2, 3, 4, 4), f(2, 5, 6, 2))

TREE = {
    "nodes_treeids": [0, 0, 0],
    "nodes_nodeids": [0, 1, 2],
    "nodes_featureids": [1, 0, 0],
    "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
    "nodes_values": [0.0] * 3,
    "nodes_truenodeids": [1, 0, 0],
    "nodes_falsenodeids": [2, 0, 0],
}
LEAVES = {"treeids": [0, 0], "nodeids": [1, 2], "ids": [0, 1], "weights": [0.7, 0.9]}
SVM = {"kernel_type": "LINEAR", "kernel_params": [1.0, 0.0, 1.0], "rho": [0.1]}
TABLE = f(6, 4)

ml("ArrayFeatureExtractor", f(2, 3, 4), n(4, 2))
ml("CategoryMapper", n(3, 2, 5), cats_int64s=[0, 1], cats_strings=["a", "b"])
ml("LabelEncoder", n(3, 2, 5), keys_int64s=[0, 1], values_floats=[2.0, 3.0])
ml("OneHotEncoder", n(3, 2, 5), cats_int64s=[0, 1, 2])
ml("FeatureVectorizer", TABLE, f(6, 2), inputdimensions=[4, 2])
ml("Imputer", n(2, 6, 4), imputed_value_int64s=[5, 6, 7, 8], replaced_value_int64=0)
ml("Scaler", TABLE, offset=values(4), scale=values(4))
ml("Normalizer", TABLE, norm="L2")
ml("LinearRegressor", TABLE, coefficients=values(8), intercepts=values(2), targets=2)
ml("SVMRegressor", TABLE, coefficients=values(4), **SVM)
ml("SVMClassifier", TABLE, coefficients=values(12), classlabels_ints=[0, 1, 2], outputs=2, **SVM)
ml(
    "LinearClassifier",
    TABLE,
    coefficients=values(8),
    intercepts=values(2),
    classlabels_ints=[0, 1],
    outputs=2,
)
ml(
    "TreeEnsembleRegressor",
    TABLE,
    n_targets=2,
    **TREE,
    **{f"target_{k}": v for k, v in LEAVES.items()},
)
ml(
    "TreeEnsembleClassifier",
    TABLE,
    classlabels_int64s=[0, 1],
    outputs=2,
    **TREE,
    **{f"class_{k}": v for k, v in LEAVES.items()},
)
contrib(
    "LinearAttention",
    *(f(2, 3, 8), f(2, 3, 4), f(2, 3, 6), f(2, 2, 2, 3), -np.abs(f(2, 3, 2))),
    q_num_heads=4,
    kv_num_heads=2,
    update_rule="gated",
    outputs=2,
)
