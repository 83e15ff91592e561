PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
OPENNMT := .venv-opennmt

.PHONY: setup demo test lint benchmark drill

setup: $(READY)

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

demo: $(READY)
	$(BIN)/kgdist demo

test: $(READY)
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/shellcheck --external-sources .ci/run launch/*.sh slurm/*.sh

drill: $(READY)
	$(BIN)/python -m tests.drill --kills 50

# OpenNMT-py pins an old torch, so it gets an environment of its own, on the same torch as kgdist.
$(OPENNMT)/.ready:
	$(PYTHON) -m venv $(OPENNMT)
	$(OPENNMT)/bin/pip install --quiet torch==2.13.0 configargparse ctranslate2 tensorboard pyonmttok pyyaml \
		sacrebleu rapidfuzz pyahocorasick six spacy fasttext-wheel flask waitress
	$(OPENNMT)/bin/pip install --quiet --no-deps OpenNMT-py==3.5.1
	touch $@

benchmark: $(READY) $(OPENNMT)/.ready
	$(BIN)/python -m benchmarks.train_speed --opennmt $(OPENNMT)
	$(BIN)/python -m benchmarks.decode_speed --opennmt $(OPENNMT)
