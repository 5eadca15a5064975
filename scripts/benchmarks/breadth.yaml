# What breadth.py must be told about a model, by its file's name. A free size that is not given here
# is 1. An input under `values` is filled with them, and the others are seeded noise.
minilm: &text
  shapes: {input_ids: [1, 128], attention_mask: [1, 128], token_type_ids: [1, 128]}
  values: {attention_mask: 1, token_type_ids: 0}
minilm-int8: *text
lstm:
  shapes: {tokens: [1, 128]}
piper:
  shapes: {input: [1, 64]}
  max_shapes: {/Range_output_0: [1000], /Range_1_output_0: [1000]}
  # Its noise is scaled to nothing, so that the outputs can be compared.
  values: {input_lengths: 64, scales: [0, 1, 0]}
silero_v4:
  shapes: {input: [1, 512]}
  values: {sr: 16000}
silero_v6:
  shapes: {input: [1, 576]}
  values: {sr: 16000}
tract_bidi_lstm:
  shapes: {input: [1, 128]}
tract_qlstm:
  shapes: {input: [100, 3]}
yunet_n_dynamic:
  shapes: {input: [1, 3, 256, 320]}
