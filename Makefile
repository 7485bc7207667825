PYTHON ?= python$(shell cat .python-version)
DATA ?= data
BIN := .venv/bin
# One thread for each test worker: more would only compete for the same cores. For the same reason,
# the threads that a test with `jobs` starts must sleep when idle, and not spin.
THREADS := OMP_NUM_THREADS=1 OMP_WAIT_POLICY=PASSIVE OPENBLAS_NUM_THREADS=1 OPENBLAS_THREAD_TIMEOUT=4
# LangChain installs a pytest plug-in that no test uses, and that is slow to import.
PYTEST := $(THREADS) $(BIN)/pytest -q -n auto --dist loadfile -p no:langsmith_plugin

.PHONY: demo test test-unit test-benchmarks test-outside lint docs bench

demo: .venv/base
	$(BIN)/leakmeter demo

test: .venv/dev .venv/browser
	HF_HUB_OFFLINE=1 $(PYTEST) -m "not outside and not benchmark"

# Other test files import torch, so they must not even be collected.
test-unit: .venv/unit
	$(PYTEST) $$(grep -rl --include='test_*.py' 'pytest.mark.unit' tests)

test-benchmarks: .venv/dev .venv/browser
	HF_HUB_OFFLINE=1 $(PYTEST) tests/benchmarks

# These tests download a model and packages, and run other projects' servers.
# httpcore2 overflows on a connect timeout above 24 days, which a mirror's settings may ask for.
test-outside: .venv/dev .venv-servers/installed
	HF_HUB_ETAG_TIMEOUT=86400 $(PYTEST) -m outside

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The pages that are generated from the code.
docs: .venv/base
	$(BIN)/leakmeter attacks --markdown > docs/catalogue.md
	for kind in membership memorization extraction inversion defense canaries; do \
		$(BIN)/leakmeter schema $$kind > docs/schemas/$$kind.json || exit; \
	done

bench: .venv/dev .venv-peers/installed
	$(BIN)/python benchmarks/selection.py $(DATA) .venv-peers/bin/python

.venv/base: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/unit: .venv/base
	$(BIN)/pip install --quiet --editable ".[test]"
	touch $@

.venv/dev: .venv/base
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

.venv/browser: .venv/dev
	command -v chromium || command -v chromium-browser || command -v google-chrome \
		|| { [ "$$(id -u)" = 0 ] && apt-get update -qq \
			&& apt-get install -y -qq --no-install-recommends chromium; } \
		|| $(BIN)/playwright install chromium
	touch $@

# The servers get the tests' own scikit-learn, since they load models that the tests save.
# MLServer names Python 3.12 as its latest, but what the tests use of it runs on ours.
.venv-servers/installed: tests/servers.txt .venv/dev
	$(PYTHON) -m venv .venv-servers
	.venv-servers/bin/pip install --quiet --upgrade pip
	.venv-servers/bin/pip install --quiet --ignore-requires-python --only-binary :all: -r $< \
		"$$($(BIN)/pip freeze | grep '^scikit-learn==')"
	touch $@

.venv-peers/installed: benchmarks/peers.txt .venv/dev
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet -r $< "$$($(BIN)/pip freeze | grep '^scikit-learn==')"
	touch $@
