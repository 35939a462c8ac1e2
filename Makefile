# Ray, torchvision and h5py have no build for Python 3.15.
PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install demo test lint

install: $(INSTALLED)

$(INSTALLED): setup.cfg pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -e '.[dev]'
	@# albumentations brings a plain OpenCV, which may have overwritten the one with selective search.
	$(BIN)/python -m pip install --force-reinstall --no-deps opencv-contrib-python-headless
	touch $@

demo: $(INSTALLED)
	$(BIN)/partwise demo

test: $(INSTALLED)
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
