"""Every private name of Keras and TensorFlow that we lean on, touched once. A release that drops one fails here."""

import re
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BOTH = {
    "model": "_flatten_layers _jit_compile",
    "tensor": "_keras_history",
    "softmax": "_keras_logits",
    "masked": "_keras_mask",
    "adam": "_learning_rate _momentums _velocities _velocity_hats _use_weight_decay _apply_weight_decay "
    "_var_key",
    "rmsprop": "_average_gradients",
    "adagrad": "_accumulators",
    "adadelta": "_accumulated_grads _accumulated_delta_vars",
    "variable": "_unique_id _handle",
    "handle": "_id _shape_tuple",
    "function": "_function_cache _jit_compile",
    "graph": "_call_flat",
    "slices": "_tensors _inputs _as_serialized_graph",
    "shuffled": "_reshuffle_each_iteration",
    "batched": "_batch_size",
    "spec": "_unbatch _batch",
    "script_ops": "_py_funcs",
    "py_function": "_func",
    "context": "_set_device _rng _thread_local_data",
    "tracing": "_maybe_define_function _create_concrete_function",
    "wrapped_metric": "_fn",
    "op_library": "_apply_op_helper",
}
KERAS_3 = {
    "model": "_compile_metrics _compile_loss _loss_tracker _distribute_strategy _get_metrics_result_or_logs "
    "_symbolic_build",
    "metrics": "_user_metrics _user_weighted_metrics",
    "adam": "_get_variable_index _get_current_learning_rate _trainable_variables",
    "draws": "_cast_seed",
    "stopping": "_set_monitor_op",
}
KERAS_2 = {
    "model": "_is_compiled _distribution_strategy _validate_and_get_metrics_result _steps_per_execution "
    "_train_counter _test_counter _obj_reference_counts_dict _compiled_trainable_state",
    "adam": "_index_dict _update_step _update_step_xla",
    "legacy": "_get_hyper _decayed_lr _create_all_weights",
    "scaling": "_loss_scale",
    "scale": "_weights",
    "lstm": "_could_use_gpu_kernel",
    "dropout": "_random_generator _callable_losses",
    "generator": "_generator _seed",
    "mixed": "_variable",
    "stopping": "_supports_tf_logs",
}
# Where one of these is absent, we take another way.
OPTIONAL = "_make_function _is_excluded_from_weight_decay _weight_decay_by_var_key _use_cached_eval_dataset"
NOT_OF_THESE_LIBRARIES = (
    "_target_ _fields _exit _getframe _shutdown _mmap _reconstruct _replace _asdict _tf_keras _function _step "
    "_class _noinline _input_shapes _output_shapes _run_exitfuncs _run_code _run_module_as_main _recorded_path "
    "_parse_device_input _hl _handle_exitstatus _macml_database _writable_file"
)


def test_the_lists_hold_every_private_name_in_the_source():
    listed = " ".join(
        [*BOTH.values(), *KERAS_3.values(), *KERAS_2.values(), OPTIONAL, NOT_OF_THESE_LIBRARIES]
    ).split()
    folders = ("callbacks", "runner/worker", "runner/models", "runner/data/batching")
    paths = [path for folder in folders for path in (ROOT / folder).rglob("*.py")]
    # The tests in tests/pytorch run every line that leans on a private name of PyTorch.
    source = "".join(path.read_text() for path in paths if path.parent.name != "torch")
    ours = set(re.findall(r"(?:self\.|def )(_\w+)", source))
    used = re.findall(r'(?<!self)\.(_[a-z]\w*)|"(_[a-z]\w*)"', source)
    assert {name for pair in used for name in pair if name} - ours - set(listed) == set()


@pytest.mark.tensorflow
@pytest.mark.legacy
def test_each_is_there():
    import keras
    import tensorflow as tf
    from tensorflow.python.eager import context
    from tensorflow.python.eager.polymorphic_function import tracing_compilation
    from tensorflow.python.framework import op_def_library
    from tensorflow.python.ops import script_ops

    from macml.callbacks import keras_compat

    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse", metrics=["mae"], jit_compile=False)
    slices, function = tf.data.Dataset.from_tensor_slices([1.0]), tf.function(lambda: 1)
    variable, optimizers = tf.Variable(1.0), keras.optimizers
    tf.random.set_seed(0)
    things = {
        "script_ops": script_ops,
        "py_function": script_ops.EagerFunc(print, [], False),
        "context": context.context(),
        "tracing": tracing_compilation,
        "wrapped_metric": keras.metrics.MeanAbsoluteError(),
        "op_library": op_def_library,
        "model": model,
        "tensor": model.outputs[0],
        "softmax": keras.activations.softmax(tf.ones((1, 2))),
        "masked": keras.layers.Masking()(tf.ones((1, 2, 2))),
        "adam": optimizers.Adam(amsgrad=True),
        "rmsprop": optimizers.RMSprop(centered=True),
        "adagrad": optimizers.Adagrad(),
        "adadelta": optimizers.Adadelta(),
        "variable": variable,
        "handle": variable.handle,
        "function": function,
        "graph": function.get_concrete_function(),
        "slices": slices,
        "shuffled": slices.shuffle(2),
        "batched": slices.batch(2),
        "metrics": getattr(model, "_compile_metrics", None),
        "draws": keras_compat.KERAS_3
        and sys.modules[sys.modules["keras.src.backend"].random.dropout.__module__],
        "spec": tf.TensorSpec([1]),
        "stopping": keras.callbacks.EarlyStopping(),
    }
    for name in ("adam", "rmsprop", "adagrad", "adadelta"):
        things[name].build(model.trainable_weights)
    if not keras_compat.KERAS_3:
        dropout, mixed = keras.layers.Dropout(0.5, seed=1), keras.layers.Dense(1, dtype="mixed_float16")
        dropout(tf.ones((1, 2)), training=True), mixed(tf.ones((1, 2)))
        scaling = keras.mixed_precision.LossScaleOptimizer(optimizers.SGD())
        things |= {"legacy": optimizers.legacy.SGD(), "scaling": scaling, "scale": scaling._loss_scale}
        things |= {"lstm": keras.layers.LSTM(1), "dropout": dropout, "mixed": mixed.kernel}
        things["generator"] = dropout._random_generator
    rows = [*BOTH.items(), *(KERAS_3 if keras_compat.KERAS_3 else KERAS_2).items()]
    assert [
        (owner, name) for owner, names in rows for name in names.split() if not hasattr(things[owner], name)
    ] == []
    assert (keras_compat.global_random_state(create=True) is not None) == keras_compat.KERAS_3
