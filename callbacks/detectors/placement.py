"""Reads TensorFlow's errors and node names: which op, of what type, in which layer."""

from __future__ import annotations

import re
from collections.abc import Mapping

from macml.callbacks.events import Fault, FaultKind

LayerTree = Mapping[str, "LayerTree"]
"""Each layer's name, with the layers inside it."""

_NODE = re.compile(
    r"Cannot assign a device for operation '?([\w./-]+)"
    r"|Detected at node '?([\w./-]+)"
    r"|\{\{(?:colocation_)?node ([\w./-]+)\}\}"
    r"|\[\[(?:node )?([A-Za-z_][\w./-]*)"
    r"|^ +([\w.-]+/[\w./-]+) \(\w+\)",
    re.MULTILINE,
)
_TRANSFER = re.compile(r"/_\d+$")
_NAMED_OP = re.compile(r"No registered '(\w+)' OpKernel|to support Op '(\w+)'|^(\w+): CPU *$", re.MULTILINE)
_EAGER_OP = re.compile(r"\[Op:([A-Z]\w*)\]")
_DTYPE = re.compile(r"\b(?:T|dtype|Tparams)=DT_(\w+)|and type (\w+) on ")
_DTYPE_NAMES = {"float": "float32", "double": "float64", "half": "float16"}
_UPDATE_OP = re.compile(r"Resource(Sparse)?Apply")
_OPTIMIZER_SCOPE = re.compile(
    r"(^|/)(training|[nr]?adam(w|ax)?|sgd|rmsprop|ada(grad|delta|factor)|ftrl|lion|lamb|lookahead)(_\d+)?/",
    re.IGNORECASE,
)
_UPDATE_FRAME = re.compile(r"line \d+,? in (_?update_step\w*|apply_gradients|_resource_apply_\w+)\b")
_SUFFIX = re.compile(r"_\d+$")


def parse_error(text: str) -> Fault:
    """Return a `Fault` with the op, the dtype and the part of the step that an error's text names.

    Its kind is left to `diagnose`.
    """
    nodes = nodes_in(text)
    node = nodes[0] if nodes else ""
    op = _first_capture(_NAMED_OP, text) or _first_capture(_EAGER_OP, text) or _op_of(node)
    dtype = _first_capture(_DTYPE, text)
    return Fault(
        FaultKind.UNKNOWN,
        op=op,
        dtype=dtype and _DTYPE_NAMES.get(dtype.lower(), dtype.lower()),
        in_update=bool(
            _UPDATE_OP.match(op or "") or _OPTIMIZER_SCOPE.search(node) or _UPDATE_FRAME.search(text)
        ),
        recurrent="CudnnRNN" in f"{op} {node}",
        made_by_arithmetic_pass="ArithmeticOptimizer" in node,
    )


def nodes_in(text: str) -> tuple[str, ...]:
    """Return the graph nodes that an error's text names, the failing one first."""
    names = (match[match.lastindex or 0] for match in _NODE.finditer(text))
    # A transfer between devices fails along with the real culprit, and is named after a bystander.
    return tuple(dict.fromkeys(name for name in names if not _TRANSFER.search(name)))


def layer_of(node: str, model_name: str, layers: LayerTree) -> str | None:
    """Return the innermost layer whose name scope holds a node, in the forward or the backward pass, or None."""
    scopes = node.split("/")[:-1]
    # TensorFlow adds a suffix to a scope that is opened again, and some releases of Keras 3 open
    # every scope twice. Then `dense_1` is the layer `dense`, and the model's own scope shows it.
    doubled = model_name not in scopes and any(_SUFFIX.sub("", scope) == model_name for scope in scopes)
    found = None
    for scope in scopes:
        bare = _SUFFIX.sub("", scope)
        name = next((name for name in ((bare, scope) if doubled else (scope, bare)) if name in layers), None)
        if name is not None:
            found = name
            layers = layers[name]
    return found


def _first_capture(pattern: re.Pattern[str], text: str) -> str | None:
    """Return the captured text of a pattern's first match, or None if there is no match."""
    match = pattern.search(text)
    return None if match is None else match[match.lastindex or 0]


def _op_of(node: str) -> str | None:
    """Return the op type that a node is named after, or None if its maker gave it another name."""
    name = _SUFFIX.sub("", node.rpartition("/")[2])
    return name if name[:1].isupper() else None
