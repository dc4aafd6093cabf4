PYTHON ?= python3
VENV ?= .venv
TOOLBOXES ?= .venv-toolboxes
SHARDING ?= .venv-sharding
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
PARALLEL := -n auto --maxprocesses 4
# These compare bits, which only a CPU repeats.
test test-fast test-quick test-toolboxes test-sharding test-fork test-oldest test-slurm soak: \
	export CUDA_VISIBLE_DEVICES :=
# The pinned releases need Python 3.11. On an older one, pip chooses.
PINS := $(shell $(PYTHON) -c "import sys; print('-c constraints.txt' * (sys.version_info >= (3, 11)))")

.PHONY: demo test test-fast test-quick lint docs bench soak check-install test-toolboxes test-fork \
	test-oldest test-slurm test-sharding test-gpu

demo: $(VENV)/.demo
	$(BIN)/python -m mmext_omni.demo

test: $(VENV)/.dev
	$(BIN)/python -m pytest -q $(PARALLEL)

# The kernel, the stored formats and the loops' main paths.
FAST := mmext_omni $(addprefix tests/,compat labels mixing planning samplers sources state \
	utils test_architecture.py loops/test_drop_in.py loops/test_evaluate.py \
	loops/test_mixing.py tasks/test_configs.py)
test-fast: $(VENV)/.dev
	$(BIN)/python -m pytest -q $(PARALLEL) -m 'not slow' $(FAST)

test-quick: $(VENV)/.dev
	$(BIN)/python -m pytest -q $(PARALLEL) -m 'not slow'

test-gpu: $(VENV)/.dev
	$(BIN)/python .ci/gpu_table.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# A warning, such as that of a broken link, is an error.
docs: $(VENV)/.dev
	$(BIN)/sphinx-build --quiet --fail-on-warning docs build/docs

INSTALLS ?= wheel sdist git
check-install: $(VENV)/.dev
	.ci/check_install.sh $(BIN)/python $(INSTALLS)

bench: $(VENV)/.dev $(TOOLBOXES)/.ready
	$(PIP) $(PINS) -e '.[bench]'
	$(BIN)/python benchmarks/run.py
	$(TOOLBOXES)/bin/python benchmarks/run.py --only toolboxes start_up check partial_labels predict
	$(TOOLBOXES)/bin/python benchmarks/vis_lr_speed.py

soak: $(VENV)/.demo
	$(BIN)/python soaks/soak_resume.py

# It starts a Slurm of its own. On Debian: apt install slurm-wlm munge.
test-slurm: $(VENV)/.dev
	$(BIN)/python -m pytest -q tests/slurm

# Other stacks, each in an environment of its own.
TEST_TOOLS := pytest pytest-timeout pytest-xdist hypothesis psutil tensorboard \
	seaborn scikit-learn mlxtend

# mmdet, mmseg and mmpose need mmcv's compiled ops, which conda-forge has for the CPU.
test-toolboxes: $(TOOLBOXES)/.ready
	$(TOOLBOXES)/bin/python -m pytest -q $(PARALLEL) tests/toolboxes

$(TOOLBOXES)/.ready: tests/toolboxes/requirements.txt
	$(call conda_forge,$(TOOLBOXES)) 'mmcv=2.1.0=cpu*' torchvision pip
	$(TOOLBOXES)/bin/python -m pip install --quiet -r $<
	$(TOOLBOXES)/bin/python -m pip install --quiet --no-deps mmdet==3.3.0 \
		mmsegmentation==1.2.2 mmpose==1.3.2 mmpretrain==1.2.0 mmaction2==1.2.0 \
		mmyolo==0.6.0 mmocr==1.0.1 imgaug==0.4.0 cityscapesscripts pyquaternion \
		lvis==0.5.3 panopticapi-lite==0.2.0
	touch $@

# The first torch whose FSDP2 runs on a CPU, with mmpretrain.
test-sharding: $(SHARDING)/.ready
	$(SHARDING)/bin/python -m pytest -q $(PARALLEL) tests/fsdp

$(SHARDING)/.ready:
	$(call conda_forge,$(SHARDING)) python=3.11 'pytorch=2.9=cpu*' torchvision pip
	$(SHARDING)/bin/python -m pip install --quiet mmengine==0.10.7 mmcv-lite==2.1.0 \
		mmpretrain==1.2.0 'setuptools<81' $(TEST_TOOLS)
	$(call mend_opencv,$(SHARDING)/bin)
	touch $@

test-fork: OTHER ?= .venv-fork
test-fork:
	$(PYTHON) -m venv $(OTHER)
	$(OTHER)/bin/pip install --quiet torch==2.13.0 onedl-mmengine==0.10.12 \
		opencv-python-headless torchdata $(TEST_TOOLS)
	$(OTHER)/bin/pip install --quiet --no-deps mmcv-lite==2.2.0
	$(OTHER)/bin/python -m pytest -q $(PARALLEL)

test-oldest: OTHER ?= .venv-oldest
test-oldest:
	$(PYTHON) -m venv $(OTHER)
	$(OTHER)/bin/pip install --quiet torch==2.1.0 'numpy<2' mmengine==0.10.7 \
		mmcv-lite==2.2.0 'opencv-python<4.11' $(TEST_TOOLS)
	$(OTHER)/bin/python -m pytest -q $(PARALLEL)

$(VENV)/.demo: setup.cfg constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) $(PINS) -e '.[demo]'
	$(call mend_opencv,$(BIN))
	touch $@

$(VENV)/.dev: $(VENV)/.demo
	$(PIP) $(PINS) -e '.[demo,test,lint,docs]'
	touch $@

# mmengine asks for the OpenCV build that needs libGL, which servers often lack.
mend_opencv = $(1)/python -c 'import cv2' 2>/dev/null || \
	$(1)/python -m pip install --quiet --force-reinstall --no-deps $(PINS) opencv-python-headless

conda_forge = command -v micromamba >/dev/null || { echo 'This needs micromamba on PATH.'; exit 1; }; \
	micromamba create --yes --quiet --prefix $(abspath $(1)) --channel conda-forge
