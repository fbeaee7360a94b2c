PYTHON ?= python3
JOBS ?= 2
BIN := .venv/bin
# Small tests gain more from a process for each core than from threads.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses $(JOBS) --dist loadfile
export DAGSTER_DISABLE_TELEMETRY := 1
export HF_HUB_DISABLE_TELEMETRY := 1

.PHONY: demo ui test test-slow test-all test-gpu check-gpu lint peers bench

demo ui: export DAGSTER_HOME ?= $(CURDIR)/.dagster

demo: .venv/ready .dagster/dagster.yaml
	$(BIN)/sae-pipeline demo

ui: .venv/ready .dagster/dagster.yaml
	$(BIN)/dagster dev -w workspace.yaml

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(PYTEST) -m "not slow and not gpu"

test-slow: .venv-peers/ready
	$(PYTEST) -m slow

test-all: test test-slow

test-gpu: .venv/ready
	$(BIN)/pytest -m gpu

check-gpu: .venv-peers/ready
	$(BIN)/python -m benchmarks.gpu

peers: .venv-peers/ready

bench: .venv-peers/ready
	$(BIN)/python -m benchmarks.whole_job $(if $(TEXT),--text "$(TEXT)")
	$(BIN)/python -m benchmarks.speed --peers .venv-peers/bin/python $(if $(TEXT),--text "$(TEXT)")
	$(BIN)/python -m benchmarks.data_path $(if $(TEXT),--text "$(TEXT)")
	$(BIN)/python -m benchmarks.host
	$(BIN)/python -m benchmarks.corpora $(if $(TEXT),--text "$(TEXT)")
	$(BIN)/python -m benchmarks.streaming $(if $(TEXT),--text "$(TEXT)")
	$(BIN)/python -m benchmarks.idle
	$(BIN)/python -m benchmarks.small_step

.venv/ready: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

# The peers keep their own packages and pins, and see .venv's behind those, so that every side runs on one torch.
.venv-peers/ready: benchmarks/peers.txt | .venv/ready
	test -x .venv-peers/bin/python || $(BIN)/python -m venv .venv-peers
	$(BIN)/python -c "import site; print(site.getsitepackages()[0])" \
		> "$$(.venv-peers/bin/python -c 'import site; print(site.getsitepackages()[0])')/main.pth"
	.venv-peers/bin/python -m pip install --quiet --requirement $<
	touch $@

.dagster/dagster.yaml:
	mkdir -p .dagster
	printf 'telemetry:\n  enabled: false\n' > $@
