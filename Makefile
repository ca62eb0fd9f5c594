PYTHON ?= python$(shell cat .python-version)
EOLE_PYTHON ?= python3.11  # Eole's tokenizer has no wheel for Python 3.13 or later.
BIN := .venv/bin
SCRIPTS := scripts
INSTALLED := .venv/.installed
PEERS := .venv-peers/.installed
EOLE := .venv-eole/.installed

.PHONY: install demo wheel wheel-demo test lint bench gpu

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/python $(SCRIPTS)/train_jax.py --config demo --out runs/demo
	$(BIN)/jaxnmt convert runs/demo --average 3 --out runs/demo/mean
	$(BIN)/torchnmt export runs/demo/mean --out runs/demo/model.pt
	$(BIN)/python $(SCRIPTS)/show_demo.py runs/demo/model.pt

wheel: install
	rm -rf build dist
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir dist .

# Run the demo outside the checkout, from the installed wheel. A .pth file supplies .venv's dependencies.
LIBRARIES := -c "import sysconfig; print(sysconfig.get_path('purelib'))"
wheel-demo: wheel
	set -e; elsewhere=$$(mktemp -d); trap 'rm -rf $$elsewhere' EXIT; \
	$(BIN)/python -m venv $$elsewhere/.venv; \
	$$elsewhere/$(BIN)/pip install --quiet --no-deps dist/*.whl; \
	$(BIN)/python $(LIBRARIES) > $$($$elsewhere/$(BIN)/python $(LIBRARIES))/borrowed.pth; \
	$(MAKE) -C $$elsewhere -f $(CURDIR)/Makefile --old-file install demo SCRIPTS=$(CURDIR)/scripts

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

$(PEERS): benchmarks/peers.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --requirement benchmarks/peers.txt
	touch $@

$(EOLE):
	$(EOLE_PYTHON) -m venv .venv-eole
	.venv-eole/bin/pip install --quiet eole==0.6.4 aiohttp
	touch $@

bench: install $(PEERS) $(EOLE)
	$(BIN)/python -m benchmarks.whole_path
	$(BIN)/python -m benchmarks.serving
	$(BIN)/python -m benchmarks.service
	$(BIN)/python -m benchmarks.against_eole
	$(BIN)/python -m benchmarks.preparation

gpu: install
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[cuda]"
	$(BIN)/python -c "import jax, torch; assert jax.default_backend() == 'gpu' and torch.cuda.is_available(), 'JAX and Torch must both see a GPU'"
	$(BIN)/pytest parity_tests tests/jaxnmt/training/test_step.py tests/torchnmt/export tests/torchnmt/runtime
	$(MAKE) demo $(EOLE)
	$(BIN)/python -m benchmarks.training_speed
