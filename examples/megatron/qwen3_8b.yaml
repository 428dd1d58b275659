# Qwen3-8B on one node of eight 80 GB GPUs, which the trainer and SGLang take turns on.
# It has not been run on GPUs yet. See ../gsm8k.yaml for the data.
model: Qwen/Qwen3-8B
output_dir: runs/qwen3_8b
steps: 200
data:
  train: data/gsm8k/train.jsonl
  eval: data/gsm8k/test.jsonl
  max_prompt_tokens: 512
rewards: [{name: math, workers: 16}]
batch: {prompts: 64, samples: 8}
sampling: {max_tokens: 4096}
train: {backend: megatron, devices: 8, tensor: 2, activation_checkpointing: true}
rollout: {engine: sglang, python: ~/envs/sglang, devices: 8, sleep_level: 2}
