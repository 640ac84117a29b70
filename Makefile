PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
TOOLS := .tools/.installed
EXTRAS := server,dev

REQUIRE_PYTHON = $(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null \
	|| { echo "gpusleuth needs Python 3.11 or later, and $(PYTHON) is older or missing." \
		"Name another: make PYTHON=python3.12" >&2; exit 2; }

.PHONY: install demo test test-chaos test-secure test-torch test-faults test-gpu test-cluster test-deploy lint docs dashboards release constraints

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	@test -x $(BIN)/pip || { $(REQUIRE_PYTHON); $(PYTHON) -m venv --clear .venv; }
	$(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt -e '.[$(EXTRAS)]'
	@touch $@

$(TOOLS): .ci/tools
	bash .ci/tools
	@touch $@

.env:
	sh deploy/compose/passwords

demo: $(INSTALLED)
	$(BIN)/gpusleuth demo

test: $(INSTALLED)
	$(BIN)/pytest -n 2 --dist loadfile

test-chaos: $(INSTALLED)
	$(BIN)/pytest tests/chaos

test-secure: $(INSTALLED)
	$(BIN)/pytest tests/secure

test-cluster: $(INSTALLED) $(TOOLS)
	$(BIN)/pytest tests/cluster

test-deploy: $(INSTALLED) $(TOOLS)
	$(BIN)/pytest -n 2 --dist loadfile tests/deploy

test-torch: $(INSTALLED)
	$(BIN)/pytest tests/torch

test-faults: $(INSTALLED)
	$(BIN)/pytest tests/faults

test-gpu: $(INSTALLED)
	$(BIN)/pytest tests/gpu

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy gpusleuth
	$(BIN)/mypy -p deploy.grafana -p release
	$(BIN)/lint-imports

docs: $(INSTALLED)
	$(BIN)/python -m gpusleuth.report.patterns > docs/patterns.md
	$(BIN)/python -m gpusleuth.config_page > docs/configuration.md

dashboards: $(INSTALLED)
	$(BIN)/python -m deploy.grafana.generate

release: $(INSTALLED)
	$(BIN)/python -m release

# Pins the newest versions that pyproject.toml allows, from an environment with nothing else.
constraints:
	@$(REQUIRE_PYTHON)
	set -e; fresh=$$(mktemp -d); trap 'rm -rf "$$fresh"' EXIT; \
	$(PYTHON) -m venv "$$fresh"; \
	"$$fresh/bin/pip" install --quiet --disable-pip-version-check --no-compile --upgrade setuptools -e '.[$(EXTRAS)]'; \
	echo '# The versions that the tests run with. `make constraints` writes this file.' > "$$fresh/pins"; \
	"$$fresh/bin/pip" freeze --all --exclude pip --exclude-editable >> "$$fresh/pins"; \
	cp "$$fresh/pins" constraints.txt
