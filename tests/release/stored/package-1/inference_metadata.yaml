schema_version: v1
greenroom: {format: 1, source: tiny-vlm}
model:
  max_sequence_length: 512
  vocab_size: 306
  attention: {type: grouped_query_attention, num_attention_heads: 4, num_kv_heads: 2, head_dim: 16}
tokens:
  eos_token_id: [266]
pipeline:
  models:
    vision_encoder: {filename: vision_encoder.onnx, type: vision_encoder}
    embedding:
      filename: embedding.onnx
      type: encoder
      io:
        token_input: input_ids
        optional_inputs:
          image_features:
            presence: image
            absent:
              kind: zeros
              shape: [0, 64]
    decoder:
      filename: decoder.onnx
      type: decoder
      io:
        sequence_source: inputs_embeds
        inputs_embeds_input: inputs_embeds
        logits_output: logits
        attention_mask_input: attention_mask
        kv_inputs: [past_key_values.0.key, past_key_values.0.value, past_key_values.1.key, past_key_values.1.value]
        kv_outputs: [present.0.key, present.0.value, present.1.key, present.1.value]
  dataflow:
  - {from: vision_encoder.image_features, to: embedding.image_features}
  - {from: embedding.inputs_embeds, to: decoder.inputs_embeds}
  strategy: {kind: autoregressive, decoder: decoder}
  phases:
    vision_encoder: {run_on: prompt_only, when_present: image}
    embedding: {run_on: every_step}
    decoder: {run_on: every_step}
  vision: {image_placeholder_token_id: 267}
generation: {do_sample: false}
