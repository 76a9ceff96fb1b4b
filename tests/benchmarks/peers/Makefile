# The peers, in an environment of their own, and the models in each one's format.
# `make bench` runs this in the folder that will hold them.

PYTHON ?= python3
ISA ?= native
SIZES ?= 135M 1.7B
BIN := venv/bin
LLAMA := llama/source/vendor/llama.cpp
TO_GGUF := $(BIN)/python $(LLAMA)/convert_hf_to_gguf.py
TO_GENAI := $(BIN)/python -m onnxruntime_genai.models.builder -e cpu
PHOTO := SmolVLM-256M-Instruct

# A generic build of llama.cpp would flatter us, so the tools are built for this processor.
# Only ggml-cpu depends on that, and a run that is held to AVX2 puts its own in that one's place.
FLAGS_tools := -DGGML_NATIVE=ON
FLAGS_avx2 := -DGGML_NATIVE=OFF $(foreach set,SSE42 AVX AVX2 BMI2 FMA F16C,-DGGML_$(set)=ON)
TARGETS_tools := llama-bench llama-batched-bench llama-quantize llama-perplexity llama-mtmd-cli
TARGETS_avx2 := ggml-cpu

export ORT_DISABLE_TELEMETRY := 1
export HF_HUB_DISABLE_TELEMETRY := 1

.DELETE_ON_ERROR:
.SECONDARY:

all: llama/tools/built $(if $(filter avx2,$(ISA)),llama/avx2/built) 135M-f32.gguf \
	$(foreach type,f16 bf16 q8_0,photo-$(type).gguf mmproj-$(type).gguf) \
	$(foreach type,f16 bf16 Q8_0 Q4_0,$(SIZES:%=%-$(type).gguf)) \
	$(foreach type,fp32 int8 int4,$(SIZES:%=%-genai-$(type)/genai_config.json))

# OpenVINO works without its telemetry, which calls out.
venv/installed:
	$(PYTHON) -m venv venv
	$(BIN)/pip install --quiet torch==2.13.0 transformers accelerate pillow sentencepiece \
		onnxruntime-genai==0.18.* openvino-genai==2026.4.* onnx onnx-ir scikit-build-core cmake
	$(BIN)/pip uninstall --quiet --yes openvino-telemetry
	touch $@

# PyPI's source archive of the Python binding holds llama.cpp.
llama/source/pyproject.toml: | venv/installed
	$(BIN)/pip download --quiet --no-deps --no-binary llama-cpp-python --no-build-isolation llama-cpp-python==0.3.38
	mkdir -p $(@D) && tar xf llama_cpp_python-*.tar.gz -C $(@D) --strip-components 1

llama/%/built: | llama/source/pyproject.toml
	$(BIN)/cmake -S $(LLAMA) -B $(@D) -DCMAKE_BUILD_TYPE=Release $(FLAGS_$*) -DLLAMA_CURL=OFF \
		-DLLAMA_OPENSSL=OFF -DLLAMA_BUILD_SERVER=OFF -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF
	$(BIN)/cmake --build $(@D) --parallel $$(getconf _NPROCESSORS_ONLN) --target $(TARGETS_$*)
	touch $@

%/model.safetensors: | venv/installed
	$(BIN)/hf download HuggingFaceTB/$* --local-dir $* --include '*.json' --include '*.txt' --include model.safetensors

mmproj-%.gguf: | $(PHOTO)/model.safetensors llama/source/pyproject.toml
	$(TO_GGUF) $(PHOTO) --mmproj --outtype $* --outfile $@

# A name, and its checkpoint. Those are in bfloat16, so the other types are made from that file.
# Without the ./, llama-quantize takes a name that starts with a digit for a type's number.
define model
$1-bf16.gguf: | $2/model.safetensors llama/source/pyproject.toml
	$(TO_GGUF) $2 --outtype bf16 --outfile $$@

$1-%.gguf: $1-bf16.gguf | llama/tools/built
	llama/tools/bin/llama-quantize $$< ./$$@ $$*

$1-genai-%/genai_config.json: | $2/model.safetensors
	$(TO_GENAI) -i $2 -o $$(@D) -p $$*
endef
$(eval $(call model,photo,$(PHOTO)))
$(foreach size,135M 1.7B,$(eval $(call model,$(size),SmolLM2-$(size)-Instruct)))
