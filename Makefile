PYTHON ?= python3
# To choose a build of torch, name its index or its version: make setup TORCH_INDEX=URL TORCH=torch==2.11.0
TORCH ?= torch==2.13.0
TORCH_INDEX ?=
BIN := .venv/bin
READY := .venv/.ready
OPENNMT := .venv-opennmt
TRL := .venv-trl
INSTALL_TORCH = $(BIN)/pip install --quiet $(if $(TORCH_INDEX),--index-url '$(TORCH_INDEX)') '$(TORCH)'

.PHONY: setup demo test lint benchmark drill gpu-check

setup: $(READY)
ifneq ($(TORCH_INDEX)$(filter-out file,$(origin TORCH)),)
	$(BIN)/pip uninstall --quiet --yes torch
	$(INSTALL_TORCH)
endif

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip show --quiet torch 2>/dev/null || $(INSTALL_TORCH)
	$(BIN)/pip install --quiet --editable '.[dev,documents,pretrained,s3,serve]'
	touch $@

demo: $(READY)
	$(BIN)/kgdist demo

test: $(READY)
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(if $(KGDIST_REQUIRE_ALL),,-m 'not slow')
	KGDIST_TEST_GPU=1 $(BIN)/pytest --quiet -rN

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

# TRL must run on kgdist's own torch and transformers, so its folder holds only what the environment lacks.
$(TRL)/.ready: $(READY)
	$(BIN)/pip install --quiet --upgrade --no-deps --target $(TRL) trl==1.21.0 datasets==5.2.0 pandas python-dateutil \
		pytz six dill multiprocess
	touch $@

# About 90 minutes on two cores. With DATA, a prepared corpus of real text, it measures the approximations too.
benchmark: $(READY) $(OPENNMT)/.ready $(TRL)/.ready
	$(BIN)/python -m benchmarks.train_speed --opennmt $(OPENNMT)
	$(BIN)/python -m benchmarks.decode_speed --opennmt $(OPENNMT)
	$(BIN)/python -m benchmarks.data_parallel
	$(BIN)/python -m benchmarks.host_speed
	$(BIN)/python -m benchmarks.retrieval
	$(BIN)/python -m benchmarks.reading
	$(BIN)/python -m benchmarks.chat_latency
	$(BIN)/python -m benchmarks.pretrained_speed --trl $(TRL) --rounds 2
	$(BIN)/python -m benchmarks.zero_memory
	$(BIN)/python -m benchmarks.commands
	$(BIN)/python -m benchmarks.endurance
	$(BIN)/python -m benchmarks.prepare_scale
ifdef DATA
	$(BIN)/python -m benchmarks.approximations --data '$(DATA)'
endif

# In an environment of your own that has kgdist[dev], TRL and a CUDA torch: python -m benchmarks.gpu_check
gpu-check: $(READY) $(TRL)/.ready
	$(BIN)/python -m benchmarks.gpu_check --trl $(TRL)
