PYTHON ?= python3
BIN := .venv/bin
EXTRAS := dev,onnx,openvino,ncnn,timm,foundation,mlflow,wandb,video,track

# Installs this package with the given extras. opencv-python needs libGL, which servers and containers often lack.
# pip would compile on one core, and the libraries' own tests too. A few of their files are for newer Pythons.
define install
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --no-compile --editable ".$(1)"
	$(BIN)/python -c "import cv2" 2>/dev/null || { \
		$(BIN)/pip uninstall --yes opencv-python && \
		$(BIN)/pip install --force-reinstall --no-deps opencv-python-headless; }
	$(BIN)/python -m compileall -qq -j 0 -x '/site-packages/.*/tests/' .venv/lib/python*/site-packages || true
	touch .venv/.minimal $@
endef

.PHONY: setup demo test test-litert lint gpu-check

setup: .venv/.ready

.venv/.ready: pyproject.toml
	$(call install,[$(EXTRAS)])

.venv/.minimal: pyproject.toml
	$(call install)

demo: .venv/.minimal
	$(BIN)/python tools/draw_demo_data.py datasets/shapes
	$(BIN)/detector train -f exps/demo.py --overwrite
	$(BIN)/detector eval -c runs/demo/best_ckpt.pth --test

# By default xdist starts with the files that have the most tests, and so ends on the slowest.
test: setup
	$(BIN)/python -m compileall -q detector
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

# LiteRT's converter pins older libraries than other extras allow, so it gets an environment on top of ours.
.venv-litert/.ready: .venv/.ready
	$(PYTHON) -m venv --without-pip .venv-litert
	$(BIN)/python -c "import site; print(f'import site; site.addsitedir({site.getsitepackages()[0]!r})')" \
		> "$$(echo .venv-litert/lib/python*/site-packages)/borrowed.pth"
	.venv-litert/bin/python -m pip install --no-warn-conflicts litert-torch
	touch $@

test-litert: .venv-litert/.ready
	.venv-litert/bin/python -m pytest tests/deploy -k litert

# `make gpu-check device=cpu` runs it without a GPU.
gpu-check: setup
	$(BIN)/python tools/gpu_check.py $(if $(device),device=$(device))

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
