"""The messages that tell each kind of fault. A new message is one row here and one test case."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from macml.callbacks.events import FaultKind as Kind
from macml.runner.policy import log_context
from macml.runner.policy.log_context import Context

TORCH_ON_CPU = "With Keras, KERAS_TORCH_DEVICE=cpu keeps everything on the CPU."
_KERAS_2_ADAMW = (
    "On a Mac, Keras 2 tries to swap AdamW for a legacy version, and there is none. Pass an object, as in "
    'optimizer=keras.optimizers.AdamW(), and not the name "adamw". If that fails too, upgrade to Keras 2.15 or 3.'
)

_MLX_AGAIN = (
    "MLX needs Apple silicon, an arm64 Python and macOS 14, and each wheel is built for one release of macOS. "
    "Install it again on this Mac: pip install --force-reinstall --no-cache-dir mlx mlx-metal"
)
KERAS_HUB_FIX = 'pip install --no-deps "keras-hub==0.25.1" && pip install kagglehub regex'
OPEN_FILES = "Too many open files"
DISPLAY_TIMEOUT = re.compile(r"Impacting ?Interactivity", re.IGNORECASE)
_ONLY_A_WARNING = "This is only a warning."

Condition = Callable[[Context], bool]

# Where several rows match, the first wins: a cause stands above the messages that it drags along.
# A third part is advice, for a message that none of our remedies answers.
# A fourth says what the rest of the log must allow. Where it does not, a later row may still match.
_ROWS: tuple[tuple[Kind, str] | tuple[Kind, str, str] | tuple[Kind, str, str | None, Condition], ...] = (
    (
        Kind.INSTALL,
        r"-packages/keras_hub/\S+ line \d+, in <module>|keras.hub \S+ (requires|depends on) tensorflow",
        "The latest keras-hub wants TensorFlow 2.20, which tensorflow-metal cannot load into. This one works, but "
        f"for its tokenizers, which need tensorflow-text: {KERAS_HUB_FIX}",
    ),
    (
        Kind.INSTALL,
        r"Failed to load the default metallib|Unable to build metal library from source",
        _MLX_AGAIN,
    ),
    (
        Kind.INSTALL,
        r"libmlx\.(dylib|so)\b.{0,40}(no such file|cannot open)|not loaded: \S*libmlx",
        _MLX_AGAIN,
    ),
    (Kind.INSTALL, r"(distribution found for|satisfies the requirement|No module named) '?mlx\b", _MLX_AGAIN),
    (Kind.INSTALL, r"::eval_cpu\] Currently only supports float32|without metal backend", _MLX_AGAIN),
    (
        Kind.INSTALL,
        r"\[Compile::eval_cpu\] Failed to compile",
        "On the CPU, MLX calls a C++ compiler. Run xcode-select --install, or set MLX_DISABLE_COMPILE=1.",
    ),
    (
        Kind.INSTALL,
        r"\[metal::\w+\] No Metal device|Failed to load device",
        "MLX cannot reach the GPU, as in a virtual machine or a sandbox. Run it from a terminal of the Mac itself, or "
        "call mx.set_default_device(mx.cpu).",
    ),
    (
        Kind.MISSING_KERNEL,
        r"\[metal::Device\] Unable to load (kernel|function)|float64 is not supported on the GPU"
        r"|not yet supported on the GPU|::eval_gpu\].{0,60}(NYI|not supported|does not support)",
        "MLX has no GPU kernel for this op and type. Cast to float32, pass stream=mx.cpu to that op, or upgrade MLX.",
    ),
    (
        Kind.INSTALL,
        r"CERTIFICATE_VERIFY_FAILED",
        "This Python does not trust the server's certificate. python.org's comes with none: run "
        '"Install Certificates.command" in its folder under /Applications. Behind a proxy, set SSL_CERT_FILE.',
    ),
    (
        Kind.INSTALL,
        r"OMP: Error #15|found lib\w*omp\w*\.dylib already initialized",
        "Two packages have each brought an OpenMP runtime, as when conda's and pip's are mixed. Install them all from "
        "one source, in a new environment. KMP_DUPLICATE_LIB_OK only hides this, and may give wrong numbers.",
    ),
    (
        Kind.USER_ERROR,
        OPEN_FILES,
        "The process has reached its limit of open files, which on a Mac is 256. Raise it first, as macml-run does: "
        "ulimit -n 10240",
    ),
    (
        Kind.NATIVE_CRASH,
        r"in progress in another thread when fork\(\) was called|process has forked and you cannot use"
        r"|crashed on child side of fork",
        "Apple's frameworks do not survive a fork. Start child processes with "
        'multiprocessing.get_context("spawn"), or use threads.',
    ),
    (
        Kind.USER_ERROR,
        r"\bNS(Window|Application|View|Menu)\b.{0,80}main thread|(nextEventMatchingMask|setting the main menu).{0,60}"
        r"main thread|main thread is not in main loop|Tcl_AsyncDelete: async handler deleted by the wrong thread"
        r"|Cannot create a GUI FigureManager outside the main thread",
        "The program used a window from a thread other than the main one, which macOS forbids. The GPU has no part "
        'in this. For Matplotlib, call matplotlib.use("Agg") before importing pyplot, and save figures to files. '
        "Call anything else that opens a window, such as cv2.imshow, from the main thread.",
    ),
    (
        Kind.INSTALL,
        r"(distribution found for|satisfies the requirement|No module named|requires|dlopen\(\S*/) ?[`']?"
        r"(tensorflow` and `)?tensorflow[-_]text",
        "tensorflow-text must have the same minor version as TensorFlow, and has no wheel for Apple silicon "
        'before 2.17. These fit: pip install "tensorflow==2.18.1" "tensorflow-text==2.18.1" "tensorflow-metal==1.2.0"',
    ),
    (
        Kind.INSTALL,
        r"(distribution found for|satisfies the requirement) tensorflow[-_](?!macos|metal)\w",
        "This add-on to TensorFlow has no wheel of that version for this Python and chip. Its page on PyPI lists "
        "the wheels that exist.",
    ),
    (
        Kind.INSTALL,
        r"\bmutex lock failed: Invalid argument|RAW: Lock blocking",
        "TensorFlow 2.20 clashes on macOS with pyarrow and other packages that bring their own protobuf. "
        'Go back to a release that does not: pip install "tensorflow==2.18.1" "tensorflow-metal==1.2.0"',
        log_context.may_be_the_protobuf_clash,
    ),
    (
        Kind.INSTALL,
        r"Cannot register 2 metrics with the same name|Another metric with the same name already exists",
        "Keras and TensorFlow are out of step. TensorFlow 2.15 and earlier need the Keras of the same minor "
        'version, as in pip install "tensorflow==2.15.0" "keras==2.15.0". Later ones need Keras 3.',
        log_context.may_be_out_of_step,
    ),
    (
        Kind.INSTALL,
        r"has a zero-fill section type",
        'macOS 27 refuses to load this library. If it is part of SciPy 1.15: pip install "scipy!=1.15.*"',
        lambda context: context.may_have("macos", since=(27, 0)),
    ),
    (
        Kind.INSTALL,
        r"default_memory_space is not supported",
        'jax-metal does not fit JAX 0.5.1 or later. Use pip install "jax==0.5.0" "jaxlib==0.5.0", or set '
        "JAX_PLATFORMS=cpu.",
        lambda context: context.may_have("jax", since=(0, 5)),
    ),
    (
        Kind.MISSING_KERNEL,
        r"failed to legalize operation '(mhlo|stablehlo|chlo)\.",
        "jax-metal lacks this operation, and cannot hand it to the CPU by itself. Run that part under "
        'jax.default_device(jax.devices("cpu")[0]), or set JAX_PLATFORMS=cpu.',
    ),
    (
        Kind.MISSING_KERNEL,
        r"not (currently )?(implemented|supported) (for|on) the MPS (device|backend)",
        "PyTorch lacks this operator on Apple's GPU. Set PYTORCH_ENABLE_MPS_FALLBACK=1 before Python starts, and "
        f"it runs on the CPU. {TORCH_ON_CPU}",
    ),
    (
        Kind.MISSING_KERNEL,
        r"MPS framework doesn't support float64",
        'PyTorch has no float64 on Apple\'s GPU. Convert the data first, as in array.astype("float32"). '
        + TORCH_ON_CPU,
    ),
    (
        Kind.OUT_OF_MEMORY,
        r"MPS backend out of memory",
        "PyTorch has reached its limit of memory on Apple's GPU. Take a smaller batch. Do not set "
        f"PYTORCH_MPS_HIGH_WATERMARK_RATIO=0.0, as the message suggests: that can freeze the Mac. {TORCH_ON_CPU}",
    ),
    (
        Kind.MISSING_KERNEL,
        r"not supported (on|at the|by) MPS|MPS (does not|doesn't) support|\bMPS: Unsupported|Adaptive pool MPS:",
        f"PyTorch's GPU cannot run this op with these settings. Call it on tensors on the CPU. {TORCH_ON_CPU}",
    ),
    (
        Kind.USER_ERROR,
        r"Placeholder storage has not been allocated on MPS|can't convert mps:\d device type tensor to numpy",
        'A tensor is on another device than this call needs. Move it first, with .to("mps") or .cpu().',
    ),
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
    (Kind.INSTALL, r"illegal (hardware )?instruction|\bSIGILL\b", None, log_context.is_before_training),
    (Kind.INSTALL, r"compiled to use \w+ instructions, but these aren't"),
    (Kind.INSTALL, r"incompatible architecture|mach-o,? but wrong architecture"),
    (Kind.INSTALL, r"compiled (against (API|ABI) version|using NumPy \d)|numpy\.dtype size changed"),
    (Kind.INSTALL, r"numpy\._?core\.\w+ failed to import|_ARRAY_API not found|`np\.\w+` was removed"),
    (Kind.INSTALL, r"module 'numpy' has no attribute '(object|bool|int|float|typeDict|dtypes)'"),
    (Kind.INSTALL, r"Cannot convert a symbolic (tf\.)?Tensor \(\S*strided_slice\S*\) to a numpy array"),
    (Kind.INSTALL, r"libprotobuf FATAL", None, log_context.is_before_training),
    (
        Kind.INSTALL,
        r"Descriptors cannot (not )?be created directly|Protobuf Gencode/Runtime",
    ),
    (Kind.INSTALL, r"No module named '(tensorflow|keras|tf_keras)['.]|Failed to load the native TensorFlow"),
    (Kind.INSTALL, r"(No matching distribution found for|satisfies the requirement) tensorflow"),
    (
        Kind.XLA_UNSUPPORTED,
        r"could not find registered (platform with id|compiler for platform|transfer manager)",
    ),
    (Kind.XLA_UNSUPPORTED, r"Could not find compiler for platform|No JIT device registered for"),
    (Kind.XLA_UNSUPPORTED, r"unsupported operations when trying to compile graph.{0,200} on XLA_GPU"),
    # XLA cannot reach a variable on the CPU, such as a counter that `gpu_tuning` keeps there.
    (Kind.XLA_UNSUPPORTED, r"Trying to access resource .{0,500}\n Cf\. \S+/xla/known_issues"),
    (Kind.OUT_OF_MEMORY, r"OOM when allocating|ResourceExhaustedError|RESOURCE_EXHAUSTED|std::bad_alloc"),
    (Kind.OUT_OF_MEMORY, r"Insufficient Memory|CallbackErrorOutOfMemory|out of (application )?memory"),
    (Kind.OUT_OF_MEMORY, r"\bMemoryError\b|failed to allocate memory"),
    (Kind.OUT_OF_MEMORY, r"\[(metal::)?malloc\] (Resource limit|Attempting to allocate|Unable to allocate)"),
    (Kind.COMMAND_BUFFER, DISPLAY_TIMEOUT.pattern),
    (
        Kind.COMMAND_BUFFER,
        r"command buffer (exited with error|execution failed)|kIOGPUCommandBufferCallbackError",
    ),
    (
        Kind.COMMAND_BUFFER,
        r"Execution of the command buffer was aborted|\(IOAF code \d+\)|gpu::check_error\(MTL",
    ),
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
        Kind.NATIVE_CRASH,
        r"mutex lock failed|illegal (hardware )?instruction|libprotobuf FATAL|zsh: trace trap|Trace/BPT trap"
        r"|\bSIG(ILL|TRAP)\b",
    ),
    (
        Kind.OUT_OF_MEMORY,
        r"Killed: 9|zsh: killed|^Killed$|(exit code|exit status|code) (-9|137)\b|\bSIGKILL\b",
    ),
    (Kind.SPURIOUS_SHAPE, r"input must be 4-dimensional ?\[\d+(,\d+){4}\]|Incompatible shapes: \[0\] vs\."),
    (
        Kind.USER_ERROR,
        r"optimizers\.legacy` is not supported",
        "Keras 3 has no legacy optimizers. Remove `.legacy`, as in keras.optimizers.Adam.",
    ),
    (
        Kind.OPTIMIZER,
        r"'str' object has no attribute 'minimize'|Unknown optimizer: '?adamw",
        _KERAS_2_ADAMW,
        log_context.may_be_keras_2,
    ),
    (
        Kind.OPTIMIZER,
        r"'(Adam|SGD|RMSprop|Nadam)' object has no attribute 'build'",
        "Keras 2 cannot load the legacy optimizer that it chose on a Mac. Pass compile=False to load_model.",
        log_context.may_be_keras_2,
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
        f"{_ONLY_A_WARNING} On Keras 2, the optimizers in keras.optimizers.legacy are faster on a Mac's GPU.",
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
    """A known message that was found in a text. A lower `row` is more telling."""

    kind: Kind
    line: str
    row: int
    place: int
    """Where in the text the message starts."""
    advice: str | None = None

    @property
    def is_warning(self) -> bool:
        """Return whether programs that finish print this message too."""
        return self.kind is Kind.HARMLESS or (self.advice or "").startswith(_ONLY_A_WARNING)


@dataclass(frozen=True)
class _Signature:
    """One row of the table, with its pattern compiled."""

    kind: Kind
    pattern: re.Pattern[str]
    advice: str | None = None
    applies: Condition = lambda context: True


_SIGNATURES = tuple(
    _Signature(row[0], re.compile(row[1], re.IGNORECASE | re.MULTILINE), *row[2:]) for row in _ROWS
)
_LONGEST_EVIDENCE = 400


def find(text: str, *, among: frozenset[Kind] | None = None) -> Match | None:
    """Return the most telling known error message in a text, with its kind of fault and its line, or None."""
    return next(find_all(text, among=among), None)


def find_all(text: str, *, among: frozenset[Kind] | None = None) -> Iterator[Match]:
    """Yield each known message in a text whose cause the rest of the text allows, the most telling first."""
    for row, signature in enumerate(_SIGNATURES):
        if among is not None and signature.kind not in among:
            continue
        found = signature.pattern.search(text)
        if found and signature.applies(Context(text, found.start())):
            start = max(text.rfind("\n", 0, found.end() - 1) + 1, found.start() - _LONGEST_EVIDENCE // 2)
            line = text[start : start + _LONGEST_EVIDENCE].partition("\n")[0].strip()
            yield Match(signature.kind, line, row, found.start(), signature.advice)
