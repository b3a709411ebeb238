PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CONSTRAINTS ?= constraints.txt
# Most tests wait for a server rather than compute, so this may exceed the number of cores.
JOBS ?= 3

.PHONY: help demo test test-all test-lowest lint generate bench soak

help: ## List these targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 14

demo: $(VENV)/.demo ## Watch the worker learn, on a local Kafka and Redis
	@exec $(BIN)/bandit-worker demo $(ARGS)

test: $(VENV)/.dev ## Run the tests, without the slow ones
	$(BIN)/pytest -n $(JOBS) -m "not slow" $(ARGS)

test-all: $(VENV)/.dev ## Run every test
	$(BIN)/pytest -n $(JOBS) $(ARGS)

test-lowest: .venv-lowest/constraints.txt ## Run the tests on the oldest libraries that pyproject.toml allows
	$(MAKE) test VENV=.venv-lowest CONSTRAINTS=$<

lint: $(VENV)/.dev ## Check style, types and the direction of imports
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

generate: $(VENV)/.dev ## Write the dashboards, alerts, chart schema and table of metrics anew
	$(BIN)/python -m deploy.generate

bench: $(VENV)/.bench ## Run the benchmarks, or the parts in ARGS; DATA=folder adds those on public data sets
	$(BIN)/python -m benchmarks $(if $(DATA),--data "$(DATA)") $(ARGS)

soak: $(VENV)/.dev ## Send millions of events through replicas under random faults
	$(BIN)/python -m tests.faults.soak $(ARGS)

# Each lower bound of the package and of its demo extra, as an exact version.
.venv-lowest/constraints.txt: pyproject.toml
	@mkdir -p $(@D)
	sed -n 's/^    "\([a-z0-9-]*\)[^>"]*>=\([0-9.]*\).*/\1==\2/p' $< > $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=...")'
	$(PYTHON) -m venv $(VENV)

# .demo, .dev and .bench record that the extra of that name is installed.
$(VENV)/.demo $(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: pyproject.toml $(CONSTRAINTS) | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --constraint $(CONSTRAINTS) --editable ".[$*]"
	@touch $@
