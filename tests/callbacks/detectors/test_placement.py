import subprocess
import sys

import pytest

from macml.callbacks.detectors.placement import layer_of, parse_error

ERRORS = {
    "No registered 'AddN' OpKernel for 'GPU' devices compatible with node "
    "{{node model/bert/ArithmeticOptimizer/AddOpsRewrite_add_1}}\n Requested Attributes: N=2, T=DT_INT64": {
        "op": "AddN",
        "dtype": "int64",
        "made_by_arithmetic_pass": True,
    },
    "No OpKernel was registered to support Op 'CudnnRNNV3' used by {{node cond_40/then/_0/cond/CudnnRNNV3}} "
    "with these attrs: [T=DT_FLOAT]": {"op": "CudnnRNNV3", "dtype": "float32", "recurrent": True},
    "Cannot assign a device for operation model/embedding/embedding_lookup: Could not satisfy\n"
    "AssignSubVariableOp: GPU CPU \nResourceGather: CPU \n  Adam/AssignSubVariableOp (AssignSubVariableOp)": {
        "op": "ResourceGather",
        "in_update": False,
    },
    "Incompatible shapes: [0] vs. [5,40,20]\n\t [[{{node Lookahead/update/mul_11}}]]": {"in_update": True},
    "[[adam/Mul_7/ReadVariableOp/_140]]\n [[{{node model/dense/Relu}}]]": {"op": "Relu", "in_update": False},
    "Could not satisfy device specification. [Op:ResourceApplyAdam]": {
        "op": "ResourceApplyAdam",
        "in_update": True,
    },
    "": {"op": None, "dtype": None, "in_update": False},
}
TREE = {"dense": {}, "dense_1": {}, "block": {"conv": {}}}


@pytest.mark.parametrize(("text", "expected"), ERRORS.items(), ids=range(len(ERRORS)))
def test_an_error_gives_up_its_place(text, expected):
    fault = parse_error(text)
    assert {name: getattr(fault, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("node", "layer"),
    [
        ("net/dense_1/MatMul", "dense_1"),
        ("net_1/dense_1/MatMul", "dense"),
        ("net_1/dense_1_2/MatMul", "dense_1"),
        ("gradient_tape/net/block/conv/Conv2D", "conv"),
        ("net/block/Mul", "block"),
        ("adam/Sqrt", None),
    ],
)
def test_a_node_belongs_to_the_innermost_layer_whatever_the_suffixes(node, layer):
    assert layer_of(node, "net", TREE) == layer


def test_what_the_supervisor_imports_does_not_start_keras():
    modules = ", ".join(
        f"macml.callbacks.{name}" for name in ("events", "measuring.footprint", "detectors.placement")
    )
    code = f"import sys, {modules}; print(sorted({{'keras', 'tensorflow'}} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
