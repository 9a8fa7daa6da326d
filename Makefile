# Every target makes its own environment in .venv. ARGS is passed on, as in
#   make demo ARGS="--strategy zero3 --data book.txt"
PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
ARGS ?=
# The version of Python on the machine that `make wheels` gathers for.
GPU_PYTHON ?= 3.12

BIN := $(VENV)/bin
INSTALL := DS_BUILD_OPS=0 $(BIN)/python -m pip install --quiet --no-compile
RUN := PATH="$(abspath $(BIN)):$$PATH"
# A file's tests share their launches of ranks, so they stay on one worker.
PYTEST := $(RUN) python -m pytest --numprocesses logical --maxprocesses 4 --dist loadfile

.PHONY: demo demo-local test test-long test-cuda gpu-report wheels lint bench clean

demo: $(VENV)/.demo
	$(RUN) python examples/demo.py $(ARGS)

demo-local: $(VENV)/.demo
	$(RUN) python examples/lose_a_node.py

test: $(VENV)/.test
	$(PYTEST) $(ARGS)

# The fault proofs and differential tests at full length, and those too slow for CI.
test-long: $(VENV)/.test
	ASYNCCKPT_LONG=1 $(PYTEST) --timeout=7200 tests/faults tests/differential \
		tests/lightning tests/save/test_retention.py tests/load/test_damage.py \
		tests/load/test_mutations.py tests/resume/test_window.py tests/resume/test_local_tier.py $(ARGS)
	$(PYTEST) -m long $(ARGS)

# On a GPU machine, in the Python that is there: it needs only our core dependencies.
test-cuda:
	$(PYTHON) -m tests.cuda $(ARGS)

# With the torch that is there, and offline if wheels/ is. Without torch, in .venv.
gpu-report: export DS_BUILD_OPS = 0
gpu-report:
	if $(PYTHON) -c "import importlib.util as u; exit(not u.find_spec('torch'))"; then \
		$(PYTHON) -m benchmarks.gpu.environment && bin=.tools/gpu/bin; \
	else \
		$(MAKE) $(VENV)/.demo && bin=$(BIN); \
	fi && PATH="$$(cd $$bin && pwd):$$PATH" python -m benchmarks.gpu $(ARGS)

wheels: $(VENV)/.demo
	DS_BUILD_OPS=0 $(RUN) python -m benchmarks.gpu.environment wheels $(GPU_PYTHON)

lint: $(VENV)/.test
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(RUN) lint-imports

bench: $(VENV)/.bench
	$(RUN) python -m benchmarks $(ARGS)

clean:
	rm -rf $(VENV) .tools wheels build dist *.egg-info .hypothesis .*_cache

# torch comes first, since DeepSpeed's build looks for it. Bytecode is compiled at the
# end, on all cores. Like pip, that passes over files that do not compile.
$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --upgrade "pip>=25.1"
	$(INSTALL) "$(TORCH)"
	touch $@

$(VENV)/.demo $(VENV)/.test $(VENV)/.bench: $(VENV)/.%: $(VENV)/.torch pyproject.toml constraints.txt
	$(INSTALL) --constraint constraints.txt --editable ".[s3,gcs,azure,deepspeed]" --group $*
	$(BIN)/python -m compileall -qq -j0 $(VENV)/lib || true
	touch $@
