PYTHON ?= python3
SOLUTIONS ?= yes
REPOSITORY ?=
BIN := .venv/bin
INSTALLED := .venv/installed
PYTEST := OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -rs -n auto --maxprocesses 8 --dist loadfile
BUILD := ACBOOK_SOLUTIONS=$(SOLUTIONS) ACBOOK_REPOSITORY='$(REPOSITORY)' $(BIN)/jupyter-book build . --all -n -W --keep-going
KIT_PLATFORMS := $(foreach cpu,x86_64 aarch64,$(cpu)-apple-darwin $(cpu)-pc-windows-msvc $(cpu)-manylinux_2_28)
# The edition without solutions has its own output directory.
OUTPUT := $(if $(filter no,$(SOLUTIONS)),_build/no-solutions,.)
$(if $(filter yes no,$(SOLUTIONS)),,$(error SOLUTIONS must be yes or no))

.PHONY: book test test-numpy test-arm test-gpu lab outputs pdf lint faults seeds bench requirements wheels install clean

book: $(INSTALLED)
	$(BUILD) --path-output $(OUTPUT)
	@echo "Open file://$(abspath $(OUTPUT))/_build/html/index.html"

test: book
	$(PYTEST) --nbval tests book

# QuantEcon needs Numba, which holds the pinned NumPy back, so this leaves out the tests that import it.
test-numpy: $(INSTALLED)
	$(BIN)/python -m pip install -q --upgrade --no-warn-conflicts --target _build/newest-numpy numpy scipy
	PYTHONPATH=$(abspath _build/newest-numpy) $(PYTEST) tests --ignore tests/book \
		$(addprefix --ignore=,$(shell grep -rl --include='*.py' '^from quantecon' tests)) \
		--ignore=tests/models/test_recipes.py

test-arm: $(INSTALLED)
	.ci/test-arm

test-gpu:
	PYTHON=$(PYTHON) .ci/test-gpu

lab: $(INSTALLED)
	$(BIN)/python tools/lab.py
	$(BIN)/jupyter lab notebooks --LabApp.default_url=/lab/tree/index.ipynb $(if $(filter 0,$(shell id -u)),--allow-root)

outputs: $(INSTALLED)
	$(BIN)/python tools/chapter.py outputs book/*.ipynb

pdf: $(INSTALLED)
	$(BUILD) --path-output $(OUTPUT) --builder latex
	cd $(OUTPUT)/_build/latex && latexmk -xelatex -quiet -halt-on-error acbook.tex
	@echo "Open $(abspath $(OUTPUT))/_build/latex/acbook.pdf"

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

faults: $(INSTALLED)
	$(BIN)/python tools/faults.py

seeds: $(INSTALLED)
	for seed in 1 2 3 4 5; do ACBOOK_SEED=$$seed $(PYTEST) --nbval book || exit 1; done

bench: $(INSTALLED)
	$(BIN)/python -m pip install -q -c requirements.txt -e ".[bench]"
	$(BIN)/python benchmarks/simulate.py
	$(BIN)/python benchmarks/batched.py
	$(BIN)/python benchmarks/models.py
	$(BIN)/python benchmarks/exact.py
	$(BIN)/python benchmarks/experiments.py
	$(BIN)/python benchmarks/diagnose.py
	$(BIN)/python benchmarks/audit.py

# Needs uv.
requirements:
	uv pip compile pyproject.toml --extra test --universal --python-version 3.15 --upgrade --no-annotate \
		--custom-compile-command "make requirements" -q -o requirements.txt
	$(MAKE) wheels

# Needs uv. Fails unless every pinned dependency of the kit has a wheel on each platform.
wheels:
	for platform in $(KIT_PLATFORMS); do uv pip compile pyproject.toml --extra lab -c requirements.txt \
		--only-binary :all: --python-version 3.15 --python-platform $$platform -q > /dev/null || exit 1; done

install: $(INSTALLED)

$(INSTALLED): requirements.txt | $(BIN)/python
	$(BIN)/python -m pip install -q -r requirements.txt -e .
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

clean:
	rm -rf _build
