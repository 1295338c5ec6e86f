# baselines/nanogpt_cpu with Llama's block. Give it data.source and data.val_source.
extends: nanogpt_cpu.yaml
model: {head_dim: 32, kv_heads: 2, mlp_ratio: 2.625, positions: rotary, rope_theta: 10000, activation: swiglu, norm: rms_gain}
