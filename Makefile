PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
# The pinned releases need Python 3.11. On an older one, pip chooses.
PINS := $(shell $(PYTHON) -c "import sys; print('-c constraints.txt' * (sys.version_info >= (3, 11)))")

.PHONY: demo test lint

demo: $(VENV)/.demo
	$(BIN)/python -m mmext_omni.demo

test: $(VENV)/.dev
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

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
