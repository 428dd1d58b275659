PYTHON ?= python3
# The offline machine's, for the virtual environment that stands in for it.
PYTHON_OFFLINE ?= python3.12
BIN := .venv/bin
ENVIRONMENTS := $(foreach name,openenv swift verifiers,.engines/$(name)/installed)
INSTALL = $(BIN)/python -m pip install --quiet $(PIP_OPTIONS) --constraint constraints.txt --editable
# The tests start hundreds of processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: quickstart stages distil interview frozen-lake pictures test test-trl test-engines test-environments test-s3 test-slow test-nodes test-parallel test-oldest bundle rehearse chaos fuzz lint bench bench-llama bench-curves bench-speculation bench-offline bench-gpu bench-host bench-growth bench-sync bench-delta bench-start bench-driver bench-checkpoint bench-agents bench-hostile bench-hybrid bench-data bench-memory bench-sandbox bench-explain bench-rewind bench-commands docs

quickstart: .venv/installed
	$(BIN)/python examples/quickstart/run.py $(ARGS)

stages: .venv/installed
	$(BIN)/python examples/stages/make_data.py runs/stages-data
	set -e; for stage in sft dpo reward_model grpo; do $(BIN)/treadle train examples/stages/$$stage.yaml $(ARGS); done

distil: .venv/installed
	$(BIN)/python examples/quickstart/make_data.py runs/quickstart-data
	$(BIN)/treadle train examples/distil/config.yaml $(ARGS)

interview: .venv/installed-agents
	$(BIN)/python examples/interview/interview.py runs/interview-data
	$(BIN)/treadle train examples/interview/config.yaml $(ARGS)

frozen-lake: .venv/installed-gymnasium
	$(BIN)/python examples/frozen_lake/compare.py $(ARGS)

pictures: .venv/installed
	$(BIN)/python examples/pictures/make_data.py runs/pictures-data
	$(BIN)/treadle train examples/pictures/config.yaml $(ARGS)

# The models are tiny, so a process for each core is faster than threads.
test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses 2 --dist loadfile --no-loadscope-reorder --durations 30 $(ARGS)

test-slow test-nodes test-parallel: test-%: .venv/installed-dev
	$(BIN)/pytest -q -m $* $(ARGS)

test-trl: .venv/installed-dev .venv/installed-bench
	$(BIN)/pytest -q -m trl $(ARGS)

# In a network of its own, because SGLang listens on every interface for its own ranks.
test-engines: .venv/installed-dev .engines/sglang/installed .engines/vllm/installed
	unshare --map-root-user --net sh -c 'ip link set lo up && exec "$$@"' sh $(BIN)/pytest -q -m engines $(ARGS)

# In a network of its own, because verifiers' defaults are hosted services.
test-environments: $(addprefix .venv/installed-,dev gymnasium mcp reasoning-gym) $(ENVIRONMENTS)
	unshare --map-root-user --net sh -c 'ip link set lo up && exec "$$@"' sh $(BIN)/pytest -q -m environments $(ARGS)

# In a network of its own, so that nothing but our SeaweedFS can be reached. WEED names its program, if it is elsewhere.
test-s3: .venv/installed-dev .venv/installed-s3 $(if $(WEED),,.engines/seaweedfs/bin/weed)
	TREADLE_TEST_WEED=$(abspath $(or $(WEED),.engines/seaweedfs/bin/weed)) \
		unshare --map-root-user --net sh -c 'ip link set lo up && exec "$$@"' sh $(BIN)/pytest -q -m s3 $(ARGS)

test-oldest: .venv-oldest/installed
	OMP_NUM_THREADS=1 .venv-oldest/bin/pytest -q --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

bundle: | $(BIN)/python
	sh offline/bundle.sh $(BIN)/python build/bundle

rehearse: bundle .venv-offline/installed
	unshare --map-root-user --net sh -c 'ip link set lo up && exec "$$@"' sh \
		.venv-offline/bin/python build/bundle/prove.py --to build/results.md $(ARGS)

chaos: .venv/installed-dev
	$(BIN)/pytest -q -m chaos $(ARGS)

fuzz: .venv/installed-dev
	FUZZ_EXAMPLES=$(or $(EXAMPLES),5000) $(BIN)/pytest -q -m fuzz --timeout 3600 --numprocesses 2 $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check --quiet
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench bench-growth bench-offline bench-speculation: .venv/installed-bench
	$(if $(PROMPTS),,$(error Name a JSONL file of prompts, such as GSM8K's: make $@ PROMPTS=train.jsonl))
	$(BIN)/python benchmarks/$(if $(filter bench,$@),step,$(@:bench-%=%)).py "$(PROMPTS)" $(ARGS)

# Generation alone. LLAMA_SERVER names a build of your own, since conda-forge's leaves out AVX.
bench-llama: .venv/installed-bench $(if $(LLAMA_SERVER),,.engines/llama.cpp/bin/llama-server)
	$(MAKE) bench ARGS='--workloads generate --sides ours llama.cpp $(if $(LLAMA_SERVER),--llama-server "$(LLAMA_SERVER)") $(ARGS)'

bench-curves: .venv/installed-bench
	$(if $(and $(PROMPTS),$(HELD_OUT)),,$(error Name GSM8K's files: make $@ PROMPTS=train.jsonl HELD_OUT=test.jsonl))
	$(BIN)/python benchmarks/curves.py "$(PROMPTS)" "$(HELD_OUT)" $(ARGS)

bench-gpu: .venv/installed-bench
	$(BIN)/python benchmarks/gpu.py $(ARGS)

bench-host: .venv/installed-dev
	$(BIN)/python benchmarks/host.py

bench-sync bench-delta bench-start bench-driver: bench-%: .venv/installed-ray
	$(BIN)/python benchmarks/$*.py $(ARGS)

bench-checkpoint: .venv/installed
	$(BIN)/python benchmarks/checkpoint.py $(ARGS)

bench-agents: .venv/installed-agents .venv/installed-ray
	$(BIN)/python benchmarks/agents.py $(ARGS)

bench-hybrid bench-sandbox bench-explain bench-rewind bench-commands: bench-%: .venv/installed
	$(BIN)/python benchmarks/$*.py

bench-hostile: .venv/installed-agents
	$(BIN)/python benchmarks/hostile.py $(ARGS)

bench-data bench-memory: bench-%: .venv/installed-lora
	$(BIN)/python benchmarks/$*.py $(ARGS)

docs: .venv/installed
	$(BIN)/python docs/make_reference.py

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Treadle needs Python 3.11+: set PYTHON=...")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	@touch $@

# The tests import a small part of their libraries, and compiling all of it takes minutes.
.venv/installed-dev: PIP_OPTIONS := --no-compile
.venv/installed-%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[$*]'
	@touch $@ .venv/installed

.venv-oldest/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(@D)
	grep -vE '^(torch|triton)==' constraints.txt > $(@D)/constraints.txt
	$(@D)/bin/pip install --quiet --no-compile --constraint $(@D)/constraints.txt 'torch==2.11.*' --editable '.[dev]'
	@touch $@

.venv-offline/installed: offline/image.txt
	$(PYTHON_OFFLINE) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet --no-compile --requirement $<
	@touch $@

$(ENVIRONMENTS): .engines/%/installed: tests/environments/install.sh
	PYTHON=$(PYTHON) sh $< $* $(@D)
	@touch $@

.engines/seaweedfs/bin/weed:
	micromamba create --yes --quiet --prefix $(abspath .engines/seaweedfs) --channel conda-forge seaweedfs=4.18

.engines/llama.cpp/bin/llama-server:
	micromamba create --yes --quiet --prefix $(abspath .engines/llama.cpp) --override-channels --channel conda-forge 'llama.cpp=9222=cpu*'

.engines/%/installed: tests/real_engines/install.sh tests/real_engines/%/requirements.txt
	PYTHON=$(PYTHON) sh tests/real_engines/install.sh $* .engines/$*
	@touch $@
