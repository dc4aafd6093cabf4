PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
PARALLEL := -n auto --maxprocesses 4
# The pinned releases need Python 3.11. On an older one, pip chooses.
PINS := $(shell $(PYTHON) -c "import sys; print('-c constraints.txt' * (sys.version_info >= (3, 11)))")

.PHONY: demo test test-quick lint bench soak check-install test-toolboxes test-fork test-oldest

demo: $(VENV)/.demo
	$(BIN)/python -m mmext_omni.demo

test: $(VENV)/.dev
	$(BIN)/python -m pytest -q $(PARALLEL)

test-quick: $(VENV)/.dev
	$(BIN)/python -m pytest -q $(PARALLEL) -m 'not slow'

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

INSTALLS ?= wheel sdist git
check-install: $(VENV)/.dev
	tools/check_install.sh $(BIN)/python $(INSTALLS)

bench: $(VENV)/.dev
	$(PIP) $(PINS) -e '.[bench]'
	$(BIN)/python tools/benchmarks/run.py

soak: $(VENV)/.demo
	$(BIN)/python tools/soak_resume.py

# Other stacks, each in an environment of its own.
TEST_TOOLS := pytest pytest-timeout pytest-xdist hypothesis psutil tensorboard \
	seaborn scikit-learn mlxtend

test-toolboxes: OTHER ?= .venv-toolboxes
test-toolboxes:
	$(PYTHON) -m venv $(OTHER)
	$(OTHER)/bin/pip install --quiet torch==2.14.1 torchvision==0.29.1 mmengine==0.10.7 \
		mmcv-lite==2.1.0 mmpretrain==1.2.0 'setuptools<81' $(TEST_TOOLS)
	$(call mend_opencv,$(OTHER)/bin)
	$(OTHER)/bin/python -m pytest -q tests/toolboxes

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
	$(PIP) $(PINS) -e '.[demo,test,lint]'
	touch $@

# mmengine asks for the OpenCV build that needs libGL, which servers often lack.
mend_opencv = $(1)/python -c 'import cv2' 2>/dev/null || \
	$(1)/python -m pip install --quiet --force-reinstall --no-deps $(PINS) opencv-python-headless
