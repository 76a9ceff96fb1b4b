schema_version: v1
greenroom: {format: 1, source: sample}
model:
  max_sequence_length: 32
  vocab_size: 306
  attention: {type: grouped_query_attention, num_attention_heads: 1, num_kv_heads: 1, head_dim: 16}
  io:
    token_input: input_ids
    logits_output: logits
    attention_mask_input: attention_mask
    kv_inputs: [past_key_values.0.key, past_key_values.0.value]
    kv_outputs: [present.0.key, present.0.value]
tokens:
  eos_token_id: [265]
generation: {do_sample: false}
