# Every target builds the environment that it needs. uv finds or fetches a Python that fits.
UV := $(shell command -v uv || echo build/uv/bin/uv)
BIN := .venv/bin
LEGACY := .venv-legacy/bin
TORCH := .venv-torch/bin
PYTEST := -m pytest -q -n 2 --dist worksteal
# On Apple silicon, an Intel Python that happens to be installed must not be chosen.
ARM := $(if $(filter 1,$(shell sysctl -n hw.optional.arm64 2>/dev/null)),-macos-aarch64)
ON_THE_OLDEST_KERAS := tests/recovery/test_ladder.py tests/callbacks/test_private_names.py tests/worker/script/calls tests/worker/guard

.PHONY: run quick test test-full test-lowest test-metal test-mps bench lint clean bytecode

run: .venv/ready
	$(BIN)/macml-train $(ARGS)

quick: .venv/ready
	$(BIN)/python $(PYTEST) -m "not tensorflow and not full"

test: .venv/mlx .venv-legacy/ready .venv-torch/ready bytecode
	$(BIN)/python $(PYTEST) -m "not full"
	$(LEGACY)/python $(PYTEST) -m "legacy and not full"
	$(TORCH)/python $(PYTEST) -m "not full" tests/pytorch

test-full: test test-lowest build/oldest-keras build/other-libraries
	$(UV) pip install --quiet --python .venv --compile-bytecode --editable ".[test-full]"
	$(BIN)/python $(PYTEST) -m full
	$(LEGACY)/python $(PYTEST) -m "legacy and full"
	$(TORCH)/python $(PYTEST) -m full tests/pytorch
	PYTHONPATH=$(CURDIR)/build/oldest-keras $(BIN)/python $(PYTEST) -m "not full" $(ON_THE_OLDEST_KERAS)

# With each dependency at its lower bound in pyproject.toml: the quick tests, and the main job.
test-lowest: build/lowest/ready
	PYTHONDONTWRITEBYTECODE= build/lowest/bin/python $(PYTEST) -m "not tensorflow and not full"
	rm -rf build/lowest/job && mkdir build/lowest/job
	cd build/lowest/job && ../bin/macml-train train.epochs=2 hydra.run.dir=run
	cd build/lowest/job && test -s run/report.html && grep -q '"mlflow_run_id": "' run/summary.json

# On the GPUs that TensorFlow and PyTorch find. tests/metal is no part of the other targets.
test-metal: .venv/mlx bytecode
	$(BIN)/python -m pytest -q tests/metal/checks.py; metal=$$?; $(MAKE) test-mps && exit $$metal

test-mps: .venv-torch/ready
	$(TORCH)/python -m pytest -q tests/metal/mps_checks.py

# make bench ARGS="--only startup --rounds 5"
bench: .venv/mlx bytecode
	PYTHONPATH=benchmarks $(BIN)/python -m speed $(ARGS)

lint: .venv/ready build/types
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p macml
	PYTHONPATH=build/types $(BIN)/lint-imports --no-cache

clean:
	rm -rf .venv .venv-legacy .venv-torch build *.egg-info

# Hundreds of processes import the source, and PYTHONDONTWRITEBYTECODE would have each compile it.
bytecode: .venv/ready
	$(BIN)/python -m compileall -q runner callbacks configs

build/lowest/ready: pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python cpython-3.11$(ARM) build/lowest
	$(UV) pip install --quiet --python build/lowest --resolution lowest-direct --upgrade --editable ".[test]"
	touch $@

# The lower bound of Keras 3.
build/oldest-keras: | .venv/ready
	$(UV) pip install --quiet --python .venv --compile-bytecode --no-deps --target $@ keras==3.5.0

# For the scripts that choose them. Only those tests have this folder on their path.
build/other-libraries: | .venv/ready
	$(UV) pip install --quiet --python .venv --compile-bytecode --no-deps --target $@ \
		tf-keras==2.18.0 jax==0.4.38 jaxlib==0.4.38

build/uv/bin/uv:
	python3 -m venv build/uv
	build/uv/bin/pip install --quiet uv

# iCloud marks all that is in a dot-folder as hidden, and Python skips a hidden .pth file, by which it finds
# macml. So the environments lie elsewhere, under a name that also keeps iCloud from uploading them.
.venv .venv-legacy .venv-torch:
	mkdir -p build/$(@:.%=%).nosync
	ln -sfn build/$(@:.%=%).nosync $@

# Compiled bytecode halves the time that every worker spends importing TensorFlow.
.venv/ready: pyproject.toml | $(UV) .venv
	$(UV) venv --quiet --allow-existing --python "$(if $(ARM),cpython-3.12$(ARM),>=3.11,<3.13)" .venv
	$(UV) pip install --quiet --python .venv --compile-bytecode --editable ".[test,lint]"
	touch $@

.venv/mlx: .venv/ready
	$(UV) pip install --quiet --python .venv --compile-bytecode --editable ".[mlx]" \
		|| echo "Going on without MLX, which on a Mac needs Apple silicon and macOS 14."
	touch $@

.venv-legacy/ready: pyproject.toml | $(UV) .venv-legacy
	$(UV) venv --quiet --allow-existing --python cpython-3.11$(ARM) .venv-legacy
	$(UV) pip install --quiet --python .venv-legacy --compile-bytecode --editable ".[legacy,test]"
	touch $@

# Without TensorFlow, as under Python 3.13. PyPI's PyTorch for Linux brings 6 GB of CUDA, so this takes the CPU's build:
# from the wheels that pip has been pointed at, if any.
.venv-torch/ready: pyproject.toml | $(UV) .venv-torch
	$(UV) venv --quiet --allow-existing --python cpython-3.11$(ARM) .venv-torch
	printf '%s\n' tensorflow tensorflow-cpu tensorflow-metal > build/without-tensorflow.txt
	$(UV) pip install --quiet --python .venv-torch --compile-bytecode --excludes build/without-tensorflow.txt \
		$(if $(PIP_FIND_LINKS),--find-links $(PIP_FIND_LINKS),--torch-backend cpu) \
		torch==2.13.0 --editable ".[torch,test]"
	touch $@

# mypy and import-linter need the folders under the names that they install as.
build/types:
	mkdir -p $@/macml
	for name in runner callbacks configs; do ln -sfn ../../../$$name $@/macml/$$name; done
