PYTHON ?= python3

.PHONY: test lint demo bench

test: .venv/installed
	.venv/bin/python -m pytest -n auto

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

demo: .venv-demo/installed
	.venv-demo/bin/python examples/refund_agent $(ARGS)

bench: .venv-bench/installed
	for script in $(or $(ONLY),tests/bench/bench_*.py); do \
		echo "== $$script"; PYTHONPATH=. .venv-bench/bin/python $$script || exit; \
	done

.venv/installed: EXTRAS = dev
.venv-demo/installed: EXTRAS = openai
.venv-bench/installed: EXTRAS = bench

%/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $*
	$*/bin/python -m pip install --quiet -c constraints.txt -e ".[$(EXTRAS)]"
	touch $@
