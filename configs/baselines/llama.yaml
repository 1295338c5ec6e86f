# baselines/nanogpt with Llama's block. Its learning rates are nanoGPT's, and have not been tuned for it.
extends: nanogpt.yaml
model:
  kv_heads: 4
  mlp_ratio: 2.6667  # 2,048 channels: with SwiGLU's third matrix, as many weights as GPT-2's MLP
  positions: rotary
  rope_theta: 10000
  activation: swiglu
  norm: rms_gain
