"""Every shipped experiment and model, with small data. As a program, it takes a step of each on the GPU."""

import sys
import tempfile
from pathlib import Path

from data import samples

import macml.configs

EXPERIMENTS = sorted(
    path.stem for path in (Path(macml.configs.__file__).parent / "experiment").glob("*.yaml")
)


def series(folder):
    return [f"data.path={samples.write_series(folder / 's.csv')}", "data.target=flow", "data.group=station"]


DATA = {
    **dict.fromkeys(
        ["resnet_cifar", "cifar_fast"], lambda folder: [f"data.root={samples.write_cifar(folder)}"]
    ),
    "resnet50_cifar100": lambda folder: [f"data.root={samples.write_cifar(folder, 100)}"],
    "cnn_fashion_mnist": lambda folder: [f"data.root={samples.write_mnist(folder)}"],
    "efficientnet_transfer": lambda folder: [
        f"data.root={samples.write_images(folder)}",
        "data.size=[32,32]",
        "model.weights=null",
        "model.trainable=false",
    ],
    "bert_text": lambda folder: [
        f"data.path={samples.write_reviews(folder / 'r.csv')}",
        "data.target=verdict",
    ],
    "lstm_grid": lambda folder: [*series(folder), "data.folds=2", "data.fold=0"],
    **dict.fromkeys(["lstm_series", "gru_series", "birnn_series", "tcn_series"], series),
}


def text(folder):
    return ["data=text", *DATA["bert_text"](folder)]


JOBS = {
    **{name: lambda folder, name=name: [f"+experiment={name}", *DATA[name](folder)] for name in EXPERIMENTS},
    "mlp": lambda folder: ["model=mlp"],
    **{
        f"{name} on text": lambda folder, name=name: [f"model={name}", *text(folder)]
        for name in ("auto", "lstm", "gru", "simple_rnn", "tcn")
    },
}


def assembled_as_on_a_mac(names):
    """Each of those jobs, or all, under the remedies that a run there starts with."""
    import tensorflow as tf

    from macml.runner.policy.plan import Plan
    from macml.runner.worker.remedies import effects, precautions

    effects.apply(Plan(remedies=("fusion_off", "gpu_tuning")))
    precautions.install(lambda *_: None, packs_masks=True)
    for name in names or JOBS:
        tf.config.optimizer.set_experimental_options({"constant_folding": True})
        with tempfile.TemporaryDirectory() as folder:
            yield name, samples.assembled(*JOBS[name](Path(folder)), "train.batch_size=4")


def main():
    for name, assembly in assembled_as_on_a_mac(sys.argv[1:]):
        assert samples.step(assembly)["loss"] > 0
        print(f"stepped: {name}")


if __name__ == "__main__":
    main()
