"""Lets a rewrite for speed into a graph only after that very graph has given Keras's own numbers with it.

A rewrite replaces some of Keras's ops by fewer or faster ones. It is right on the inputs that we thought of, and the
checks against the CPU cannot vouch for it, since they run the same rewritten graph on both devices.

So every `tf.function` is first traced as stock Keras would trace it, and a rewrite only notes that it could have applied.
When that graph is about to run on a real batch, it is traced again with the rewrites. Both graphs then run on the CPU, on
copies of the variables, and the second takes the place of the first if they agree.

What must stay true: a graph that has not passed this comparison holds no rewrite. That includes every graph that is
exported, differentiated from outside or run on another thread.
"""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf
from tensorflow.core.function.polymorphism.function_cache import FunctionCache
from tensorflow.python.eager import record
from tensorflow.python.eager.polymorphic_function import tracing_compilation
from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction
from tensorflow.python.framework import random_seed

from macml.callbacks.comparing.checker import gist_of
from macml.callbacks.patching import wrap
from macml.runner.records.notices import tell
from macml.runner.worker.remedies.against_stock import trace_and_compare
from macml.runner.worker.remedies.second_trace import RandomState, without_side_effects
from macml.runner.worker.threads import is_main_thread

FUSED_UPDATE = "optimizer update"
"""The one rewrite that changes how weights move, and so is compared on a step in which they do."""

_CANDIDATE = "macml_rewrite_candidate"
_REPLACEMENT = "macml_rewritten"

Scope = Callable[[], contextlib.AbstractContextManager[Any]]


@dataclass
class _Trace:
    """The trace that is under way on this thread."""

    allowed: frozenset[str] = frozenset()
    offered: set[str] = field(default_factory=set)
    op_seeds: list[Any] = field(default_factory=list)
    """The seeds of its random ops: those that a first trace has been given, or that a second has yet to get."""
    caches: dict[int, FunctionCache] = field(default_factory=dict)
    """For a second trace, what stands in for the caches of the functions that it calls."""


@dataclass(frozen=True)
class _RewritableGraph:
    """A stock graph to which some rewrites could apply, with all that is needed to trace it again."""

    offered: frozenset[str]
    op_seeds: tuple[Any, ...]
    random_state: RandomState
    trace_again: Callable[[], ConcreteFunction]


_trace: contextvars.ContextVar[_Trace | None] = contextvars.ContextVar("trace", default=None)
_installed: Rewriter | None = None


def may_rewrite(name: str) -> bool:
    """Note that the named rewrite fits here, and return whether the trace under way is the one that uses it."""
    trace = _trace.get()
    if trace is None or tf.executing_eagerly():
        return False
    trace.offered.add(name)
    return name in trace.allowed


def choose_graph(function: ConcreteFunction, arguments: Sequence[Any]) -> ConcreteFunction:
    """Return the rewritten form of a stock graph if both agree on these arguments, and otherwise the graph itself."""
    if _installed is not None and _CANDIDATE in vars(function):
        candidate = vars(function).pop(_CANDIDATE)
        if (rewritten := _installed.rewrite(function, candidate, arguments)) is not None:
            vars(function)[_REPLACEMENT] = rewritten
    return vars(function).get(_REPLACEMENT, function)


def install(
    scope: Scope = contextlib.nullcontext, on_left_out: Callable[[str], None] = lambda name: None
) -> None:
    """Start to offer rewrites. Comparisons run inside `scope`, and `on_left_out` hears of a rewrite that fails one."""
    global _installed
    _installed = Rewriter(scope, on_left_out)
    wrap(tracing_compilation, "_maybe_define_function", _look_up_or_trace)
    wrap(tracing_compilation, "_create_concrete_function", _trace_as_stock)
    wrap(random_seed, "get_seed", _repeat_op_seed)
    wrap(ConcreteFunction, "_call_flat", _call_chosen_graph)


class Rewriter:
    """Finds which of the rewrites that fit a graph give its stock numbers."""

    def __init__(self, scope: Scope, on_left_out: Callable[[str], None]) -> None:
        self._scope = scope
        self._on_left_out = on_left_out
        self._told: set[str] = set()

    def rewrite(
        self, stock: ConcreteFunction, candidate: _RewritableGraph, arguments: Any
    ) -> ConcreteFunction | None:
        """Return the graph with as many rewrites as agree with the stock graph, or None if none does."""
        with self._scope():
            rewritten, problem = _try_rewrites(stock, candidate, candidate.offered, arguments)
            if rewritten is not None:
                return rewritten
            kept: frozenset[str] = frozenset()
            # One rewrite that fails should not cost the speed of the others.
            for name in sorted(candidate.offered):
                attempt = None
                if kept | {name} != candidate.offered:
                    attempt, problem = _try_rewrites(stock, candidate, kept | {name}, arguments)
                if attempt is None:
                    self._leave_out(name, problem)
                else:
                    rewritten = attempt
                    kept |= {name}
            return rewritten

    def _leave_out(self, name: str, problem: str) -> None:
        """Tell the user, once, that a rewrite is not used and why."""
        if name not in self._told:
            self._told.add(name)
            tell(
                f"Our faster {name} is left out, and Keras's is used: {problem or 'it gives other numbers'}."
            )
        self._on_left_out(name)


def _try_rewrites(
    stock: ConcreteFunction, candidate: _RewritableGraph, names: frozenset[str], arguments: Any
) -> tuple[ConcreteFunction | None, str]:
    """Return the graph with the named rewrites if it agrees, or None and the reason if they cannot be compared."""

    def trace_with_rewrites() -> ConcreteFunction:
        """Trace the function again with the named rewrites, with the first trace's seeds and no side effects."""
        second = _Trace(names, op_seeds=list(candidate.op_seeds))
        with without_side_effects(candidate.random_state), _tracing(second):
            return candidate.trace_again()

    try:
        return trace_and_compare(
            stock, trace_with_rewrites, arguments, must_move_weights=FUSED_UPDATE in names
        ), ""
    except Exception as error:  # If the error is the user's, the stock graph is about to raise it too.
        return None, f"the two could not be compared ({gist_of(error)})"


@contextlib.contextmanager
def _tracing(trace: _Trace) -> Iterator[_Trace]:
    """Make `trace` the one under way on this thread, until the block ends."""
    token = _trace.set(trace)
    try:
        yield trace
    finally:
        _trace.reset(token)


def _look_up_or_trace(stock: Callable[..., Any], args: Any, kwargs: Any, options: Any) -> ConcreteFunction:
    """Find a function's graph as TensorFlow does, but keep rewritten graphs out of the function's own cache."""
    outer = _trace.get()
    if outer is not None and outer.allowed:
        cache = outer.caches.setdefault(id(options.function_cache), FunctionCache())
        return stock(args, kwargs, dataclasses.replace(options, function_cache=cache))
    function = stock(args, kwargs, options)
    if outer is not None and (inner := vars(function).get(_CANDIDATE)) is not None:
        outer.offered |= inner.offered
        outer.op_seeds += inner.op_seeds
    return function


def _trace_as_stock(
    stock: Callable[..., Any], function_type: Any, type_context: Any, graph: Any, options: Any
) -> ConcreteFunction:
    """Trace a function with no rewrite, and mark its graph as a candidate if any would have applied."""
    outer = _trace.get()
    if outer is not None and outer.allowed:
        return stock(function_type, type_context, graph, options)
    random_state = RandomState.read()
    with _tracing(_Trace()) as trace:
        function = stock(function_type, type_context, graph, options)

    def trace_again() -> ConcreteFunction:
        """Trace the same function for the same input types into a fresh graph."""
        return stock(function_type, type_context, tf.__internal__.FuncGraph(options.name), options)

    if trace.offered:
        offered = frozenset(trace.offered)
        vars(function)[_CANDIDATE] = _RewritableGraph(
            offered, tuple(trace.op_seeds), random_state, trace_again
        )
    elif outer is not None:
        outer.op_seeds += trace.op_seeds
    return function


def _repeat_op_seed(stock: Callable[[Any], Any], op_seed: Any) -> Any:
    """Give a random op its seeds. In a second trace they are those of the first, so that both draw alike."""
    trace = _trace.get()
    if trace is None or tf.executing_eagerly():
        return stock(op_seed)
    if trace.allowed:
        return trace.op_seeds.pop(0) if trace.op_seeds else stock(op_seed)
    trace.op_seeds.append(stock(op_seed))
    return trace.op_seeds[-1]


def _call_chosen_graph(
    stock: Callable[..., Any], function: ConcreteFunction, tensor_inputs: Any, captured_inputs: Any
) -> Any:
    """Run a graph, or its rewritten form where that has been shown to agree."""
    if _CANDIDATE not in vars(function) and _REPLACEMENT not in vars(function):
        return stock(function, tensor_inputs, captured_inputs)
    # A tape would differentiate the graph, and no comparison covers that.
    is_taped = record.should_record_backprop([*tensor_inputs, *captured_inputs]) or (
        record.could_possibly_record() and bool(function.trainable_variables)
    )
    if is_taped or not (tf.executing_eagerly() and is_main_thread()):
        return stock(function, tensor_inputs, captured_inputs)
    chosen = choose_graph(function, tensor_inputs)
    return stock(chosen, tensor_inputs, captured_inputs if chosen is function else chosen.captured_inputs)
