# Convert a model, check it, and ask it things from a shell.

greenroom doctor >doctor.txt
grep -q kernels doctor.txt

test -f "$(greenroom pull writer --output package)/inference_metadata.yaml"

mkdir graphs && cp counter/onnx/model.onnx graphs
greenroom inspect graphs --draft
test -f graphs/inference_metadata.yaml
greenroom inspect acme/viewer --revision v2 >parts.txt
grep -q 'vision_encoder.* -> embedding' parts.txt

echo '{"cases": [{"name": "short", "input_ids": [1, 2], "tokens": [4, 8, 6]}]}' >cases.json
greenroom verify counter --variant q4 --expected cases.json --steps 4 --backend ort --in-process

echo 'in_process: true' >engine.yaml
echo '{"enum": ["yes", "no"]}' >schema.json
echo 'Is it a cat?' | greenroom run omni - --image cat.png --audio talk.wav --detail low \
    --max-pixels 4096 --json-schema schema.json --config engine.yaml >answer.txt
grep -qxE '"(yes|no)"' answer.txt

echo 'start: "one, two"' >count.lark
greenroom run package --input-ids 3,7 --grammar count.lark --stop , --stop-tokens 5,6 --json \
    --n 2 --logprobs 1 --logit-bias 65=-5 --max-tokens 20 --seed 1 --temperature 0.8 --top-k 50 \
    --top-p 0.9 --min-p 0.01 --repetition-penalty 1.1 --presence-penalty 0.1 \
    --frequency-penalty 0.1 --keep-special-tokens --in-process --backend native --device cpu \
    --precision f32 --no-capture --no-cache --route-steps --threads 1 --max-context 64 \
    --kv-pages 8 --prefill-chunk 16 --decoders 1 --encoders 1 --stuck-seconds 600 >answers.jsonl
test "$(grep -c '"text": "one"' answers.jsonl)" = 2

greenroom run viewer Hi --tensors missing.npz --regex 'a+' 2>error.txt || status=$?
test "$status" = 2
grep -q missing.npz error.txt

printf '%s\n' '/image cat.png' 'What is this?' /undo Hello /reset Bye /exit 'Never asked' |
    greenroom chat viewer --system 'Be brief.' --detail low --max-tokens 3 --ignore-eos \
        --in-process 2>figures.txt
test "$(grep -c tokens/s figures.txt)" = 3

greenroom transcribe listener talk.wav --language en --timestamps --format json --output talk.json \
    --in-process
grep -q '"text": "Hi"' talk.json

greenroom bench viewer --image cat.png --rounds 1 --threads 1 --in-process >speed.txt
grep -qi decode speed.txt
