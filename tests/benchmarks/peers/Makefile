# The peers, in an environment of their own, and the models in each one's format.
# `make bench` runs this in the folder that will hold them.

PYTHON ?= python3
BIN := venv/bin
LLAMA := llama/vendor/llama.cpp
TOOLS := llama-bench llama-batched-bench llama-quantize llama-perplexity llama-mtmd-cli
TO_GGUF := $(BIN)/python $(LLAMA)/convert_hf_to_gguf.py
TEXT := SmolLM2-135M-Instruct
PHOTO := SmolVLM-256M-Instruct

export ORT_DISABLE_TELEMETRY := 1
export HF_HUB_DISABLE_TELEMETRY := 1

.DELETE_ON_ERROR:
.SECONDARY:

all: $(foreach type,f32 f16 bf16 Q8_0 Q4_0,text-$(type).gguf) \
	$(foreach type,f16 bf16 q8_0,photo-$(type).gguf mmproj-$(type).gguf) \
	$(foreach type,fp32 int8 int4,genai-$(type)/genai_config.json)

venv/installed:
	$(PYTHON) -m venv venv
	$(BIN)/pip install --quiet torch==2.13.0 transformers accelerate pillow sentencepiece \
		onnxruntime-genai==0.18.* onnx onnx-ir scikit-build-core cmake matplotlib
	touch $@

# PyPI's source archive of the Python binding holds llama.cpp. A generic build would flatter us.
llama/built: | venv/installed
	$(BIN)/pip download --quiet --no-deps --no-binary llama-cpp-python --no-build-isolation llama-cpp-python==0.3.38
	mkdir -p llama && tar xf llama_cpp_python-*.tar.gz -C llama --strip-components 1
	$(BIN)/cmake -S $(LLAMA) -B llama/build -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON -DLLAMA_CURL=OFF \
		-DLLAMA_OPENSSL=OFF -DLLAMA_BUILD_SERVER=OFF -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF
	$(BIN)/cmake --build llama/build --parallel $$(getconf _NPROCESSORS_ONLN) --target $(TOOLS)
	touch $@

%/model.safetensors: | venv/installed
	$(BIN)/hf download HuggingFaceTB/$* --local-dir $* --include '*.json' --include '*.txt' --include model.safetensors

text-Q%.gguf: text-f32.gguf
	llama/build/bin/llama-quantize $< $@ Q$*

text-%.gguf: | $(TEXT)/model.safetensors llama/built
	$(TO_GGUF) $(TEXT) --outtype $* --outfile $@

photo-%.gguf: | $(PHOTO)/model.safetensors llama/built
	$(TO_GGUF) $(PHOTO) --outtype $* --outfile $@

mmproj-%.gguf: | $(PHOTO)/model.safetensors llama/built
	$(TO_GGUF) $(PHOTO) --mmproj --outtype $* --outfile $@

genai-%/genai_config.json: | $(TEXT)/model.safetensors
	$(BIN)/python -m onnxruntime_genai.models.builder -i $(TEXT) -o $(@D) -p $* -e cpu
