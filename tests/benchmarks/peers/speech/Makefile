# faster-whisper, its models, and the recording. `make bench` runs this in the peers' folder, after
# their own Makefile, whose environment has the torch that the converter needs.

PYTHON ?= python3
WHISPERS ?= whisper-base whisper-small
HERE := $(dir $(lastword $(MAKEFILE_LIST)))

export ORT_DISABLE_TELEMETRY := 1
export HF_HUB_DISABLE_TELEMETRY := 1

.DELETE_ON_ERROR:
.SECONDARY:

all: speech/talk.wav $(WHISPERS:%=speech/%/model.bin)

speech/venv/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet faster-whisper==1.2.* piper-tts
	venv/bin/pip install --quiet ctranslate2
	touch $@

speech/talk.wav: | speech/venv/installed
	speech/venv/bin/python -P $(HERE)record.py 10 $@

speech/%/model.bin: | speech/venv/installed
	venv/bin/ct2-transformers-converter --model openai/$* --output_dir $(@D) --force \
		--quantization int8 --copy_files tokenizer.json preprocessor_config.json
