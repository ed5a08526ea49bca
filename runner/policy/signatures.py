"""The messages that tell each kind of fault. A new message is one row here and one test case."""

from __future__ import annotations

import re
from dataclasses import dataclass

from macml.callbacks.events import FaultKind as Kind

# Where several rows match, the first wins: a cause stands above the messages that it drags along.
_ROWS: tuple[tuple[Kind, str], ...] = (
    (
        Kind.PLUGIN_LOAD,
        r"(dlopen|Library not loaded|Symbol not found).{0,400}(tensorflow-plugins|metal_plugin)",
    ),
    (Kind.PLUGIN_LOAD, r"(tensorflow-plugins|metal_plugin).{0,400}(undefined symbol|symbol not found)"),
    (
        Kind.PLUGIN_LOAD,
        r"tensorflow-plugins.{0,400}(Library not loaded|cannot open shared|invalid ELF|too short)",
    ),
    (Kind.PLUGIN_LOAD, r"platform is already registered with name"),
    (Kind.INSTALL, r"illegal (hardware )?instruction|compiled to use \w+ instructions, but these aren't"),
    (Kind.INSTALL, r"incompatible architecture|mach-o,? but wrong architecture"),
    (Kind.INSTALL, r"compiled (against (API|ABI) version|using NumPy \d)|numpy\.dtype size changed"),
    (Kind.INSTALL, r"numpy\._?core\.\w+ failed to import|_ARRAY_API not found|`np\.\w+` was removed"),
    (Kind.INSTALL, r"module 'numpy' has no attribute '(object|bool|int|float|typeDict|dtypes)'"),
    (Kind.INSTALL, r"Cannot convert a symbolic (tf\.)?Tensor \(\S*strided_slice\S*\) to a numpy array"),
    (
        Kind.INSTALL,
        r"libprotobuf FATAL|Descriptors cannot (not )?be created directly|Protobuf Gencode/Runtime",
    ),
    (Kind.INSTALL, r"No module named '(tensorflow|keras|tf_keras)['.]|Failed to load the native TensorFlow"),
    (Kind.INSTALL, r"(No matching distribution found for|satisfies the requirement) tensorflow"),
    (
        Kind.XLA_UNSUPPORTED,
        r"could not find registered (platform with id|compiler for platform|transfer manager)",
    ),
    (Kind.XLA_UNSUPPORTED, r"Could not find compiler for platform|No JIT device registered for"),
    (Kind.XLA_UNSUPPORTED, r"unsupported operations when trying to compile graph.{0,200} on XLA_GPU"),
    (Kind.OUT_OF_MEMORY, r"OOM when allocating|ResourceExhaustedError|RESOURCE_EXHAUSTED|std::bad_alloc"),
    (Kind.OUT_OF_MEMORY, r"Insufficient Memory|CallbackErrorOutOfMemory|out of (application )?memory"),
    (Kind.OUT_OF_MEMORY, r"\bMemoryError\b|failed to allocate memory"),
    (
        Kind.COMMAND_BUFFER,
        r"command buffer (exited with error|execution failed)|kIOGPUCommandBufferCallbackError",
    ),
    (Kind.COMMAND_BUFFER, r"Execution of the command buffer was aborted|\(IOAF code \d+\)"),
    (Kind.COLOCATION, r"Cannot assign a device for operation|Cannot place the graph because"),
    (Kind.MISSING_KERNEL, r"No registered '\w+' OpKernel for '?GPU|No OpKernel was registered to support"),
    (Kind.MISSING_KERNEL, r"Could not satisfy device specification|Could not find device for node"),
    (
        Kind.COLOCATION,
        r"Could not satisfy explicit device specification|Trying to access resource .{0,200} located in",
    ),
    (Kind.NATIVE_CRASH, r"failed assertion|unrecognized selector sent|Terminating app due to uncaught"),
    (Kind.NATIVE_CRASH, r"error: 'mps[._][\w.]+' op|MPSGraph\w*\.mm:\d+(:\d+)?: error|LLVM ERROR"),
    (Kind.NATIVE_CRASH, r"Check failed: |pointer being freed was not allocated|double free or corruption"),
    (
        Kind.NATIVE_CRASH,
        r"segmentation fault|bus error|EXC_BAD_ACCESS|Received signal \d+|\bSIG(SEGV|ABRT|BUS)\b",
    ),
    (Kind.NATIVE_CRASH, r"Abort trap|Fatal Python error: Aborted|(zsh:|\d) +abort\b|Aborted \(core dumped\)"),
    (
        Kind.NATIVE_CRASH,
        r"libc\+\+abi(\.dylib)?: terminating|exit code (134|138|139|-6|-11)\b|kernel (appears to have )?died",
    ),
    (
        Kind.OUT_OF_MEMORY,
        r"Killed: 9|zsh: killed|^Killed$|(exit code|exit status|code) (-9|137)\b|\bSIGKILL\b",
    ),
    (Kind.SPURIOUS_SHAPE, r"input must be 4-dimensional ?\[\d+(,\d+){4}\]|Incompatible shapes: \[0\] vs\."),
    (Kind.HANG, r"RAW: Lock blocking"),
    (Kind.OPTIMIZER, r"optimizers\.legacy` is not supported|'str' object has no attribute 'minimize'"),
    (
        Kind.OPTIMIZER,
        r"Unknown optimizer: '?adamw|'(Adam|SGD|RMSprop|Nadam)' object has no attribute 'build'",
    ),
    (
        Kind.USER_ERROR,
        r"^\W*(\w+\.)*(?-i:[A-Z]\w*(Error|Exception))\b( \(.{0,40}\))?: *(?!Graph execution)\S",
    ),
    (Kind.USER_ERROR, r"Incompatible shapes|is not in \[0, \d+\)|Cast \w+ to \w+ is not supported"),
    (Kind.USER_ERROR, r"Input to reshape is a tensor|unknown (image file )?format|must be broadcastable"),
    (
        Kind.OPTIMIZER,
        r"optimizer .{0,60} runs slowly on M1|known slowdown when using v2\.11\+ Keras optimizers",
    ),
    (Kind.HARMLESS, r"Plugin optimizer for device_type GPU is enabled|Failed to get CPU frequency"),
    (Kind.HARMLESS, r"anec\.gain_offset_control|Could not identify NUMA node|Created TensorFlow device"),
    (Kind.HARMLESS, r"Metal device set to|systemMemory: |maxCacheSize: |does not produce the same series"),
    (Kind.HARMLESS, r"rendezvous is aborting with status: OUT_OF_RANGE|MLIR (V1 )?Optimization Pass"),
    (
        Kind.HARMLESS,
        r"binary is optimized (to use|with)|oneDNN custom operations are on|To enable the following",
    ),
)


@dataclass(frozen=True)
class Match:
    kind: Kind
    line: str
    row: int


_SIGNATURES = tuple((kind, re.compile(pattern, re.IGNORECASE | re.MULTILINE)) for kind, pattern in _ROWS)
_LONGEST_EVIDENCE = 400


def find(text: str, *, among: frozenset[Kind] | None = None) -> Match | None:
    """The most telling message in a text, with the line that holds it."""
    for row, (kind, pattern) in enumerate(_SIGNATURES):
        if (among is None or kind in among) and (found := pattern.search(text)):
            start = max(text.rfind("\n", 0, found.end() - 1) + 1, found.start() - _LONGEST_EVIDENCE // 2)
            return Match(kind, text[start : start + _LONGEST_EVIDENCE].partition("\n")[0].strip(), row)
    return None
