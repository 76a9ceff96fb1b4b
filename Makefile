PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
C_SOURCES := $(wildcard kernels/cpu/csrc/*) kernels/cpu/builds.py

export ORT_DISABLE_TELEMETRY := 1
export HF_HUB_DISABLE_TELEMETRY := 1

.PHONY: demo test lint format arm peers speech-peers bench bench-text bench-photo bench-speech quality \
	figures page gpu-check references clean

demo: $(INSTALLED)
	$(BIN)/greenroom run HuggingFaceTB/SmolVLM-256M-Instruct "What is in this picture?" \
		--image docs/pictures/cat.png --detail low --max-tokens 64

test: lint
	$(BIN)/pytest --numprocesses 2 --dist loadgroup

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

format: $(INSTALLED)
	$(BIN)/ruff format
	$(BIN)/ruff check --fix

# Debian's Python for Arm, with which the tests run the NEON kernels under qemu.
arm: .arm/installed
.arm/installed:
	rm -rf .arm
	mmdebstrap --quiet --variant=extract --architectures=arm64 \
		--include=python3-minimal,libpython3-stdlib,libstdc++6 bookworm .arm
	$(PYTHON) -m pip install --quiet --target .arm/packages --python-version 3.11 --only-binary :all: \
		--platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 numpy 'ml-dtypes!=0.7.*' filelock
	@touch $@

# A benchmark saves its results in docs/figures.jsonl, and the page is then written from that.
# OPTIONS go to the benchmark: try `make bench-text OPTIONS=--help`.
BENCHMARK = PYTHONPATH=$(CURDIR)/tests $(BIN)/python -P -m benchmarks
PAGE = $(BENCHMARK).report
SECTIONS := speculation serving stages adapters targets loading threads

page: $(INSTALLED)
	$(PAGE)

figures: $(SECTIONS:%=figures-%)

figures-%: $(INSTALLED)
	$(BENCHMARK).figures.$* $(OPTIONS) && $(PAGE)

check-%: $(INSTALLED)
	$(BENCHMARK).checks.$* $(OPTIONS)

PEERS ?= .peers
ISA ?= native
SIZES ?= 135M 1.7B
WHISPERS ?= whisper-base whisper-small
RACE = $(PEERS) --isa $(ISA)

peers:
	mkdir -p $(PEERS)
	$(MAKE) -C $(PEERS) -f $(CURDIR)/tests/benchmarks/peers/Makefile PYTHON=$(PYTHON) ISA=$(ISA) SIZES="$(SIZES)"

speech-peers: peers
	$(MAKE) -C $(PEERS) -f $(CURDIR)/tests/benchmarks/peers/speech/Makefile PYTHON=$(PYTHON) WHISPERS="$(WHISPERS)"

# Against the peers; with BASE=<commit>, against that commit.
ifdef BASE
bench: $(INSTALLED)
	rm -rf build/base && mkdir -p build/base/source
	git archive --output build/base/source.tar $(BASE) && tar xf build/base/source.tar -C build/base/source
	$(BIN)/pip install --quiet --no-deps --target build/base/installed build/base/source
	$(BIN)/python tests/benchmarks/regressions.py build/base
else
bench: bench-text bench-photo bench-speech
endif

bench-text: $(INSTALLED) peers
	$(BENCHMARK).peers.text $(RACE) --sizes $(SIZES) $(OPTIONS) && $(PAGE)

bench-photo: $(INSTALLED) peers
	$(BENCHMARK).peers.photo $(RACE) $(OPTIONS) && $(PAGE)

bench-speech: $(INSTALLED) speech-peers
	$(BENCHMARK).peers.transcription $(RACE) --models $(WHISPERS) $(OPTIONS) && $(PAGE)

quality: SIZES := 135M
quality: $(INSTALLED) peers
	$(BENCHMARK).peers.quality $(RACE) $(OPTIONS) && $(PAGE)

# Needs no install: a GPU machine may have no network. GPU=stand-in rehearses it without a GPU.
GPU ?= real
GPU_PYTHON ?= $(if $(wildcard $(INSTALLED)),$(BIN)/python,$(PYTHON))
gpu-check:
	$(GPU_PYTHON) -P tests/benchmarks/gpu_check.py --gpu $(GPU) $(STAGES)

# Rewrites the expected tokens in tests/reference/, from transformers in an environment of its own.
references:
	test -d .reference || $(PYTHON) -m venv .reference
	.reference/bin/pip install --quiet torch torchvision timm transformers peft av num2words ml-dtypes
	.reference/bin/python tests/reference/make_cases.py
	.reference/bin/python tests/reference/make_families.py
	.reference/bin/python tests/reference/make_adapters.py
	.reference/bin/python tests/reference/make_mtp.py
	.reference/bin/python tests/reference/media.py
	.reference/bin/python tests/reference/video.py

# --compile: without bytecode Ray takes more than twice as long to start.
$(INSTALLED): pyproject.toml setup.py $(C_SOURCES)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "greenroom needs Python 3.11 or newer")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --compile --editable '.[dev]'
	$(BIN)/python -m compileall -q src cluster actors pipeline kernels
	@ls kernels/cpu/_portable* >/dev/null 2>&1 || \
		echo "The CPU kernels could not be compiled, so greenroom will run on ONNX Runtime."
	@touch $@

clean:
	rm -rf .venv .reference .peers .arm build dist src/*.egg-info kernels/cpu/*.so
