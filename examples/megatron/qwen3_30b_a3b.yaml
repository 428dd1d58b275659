# Qwen3-30B-A3B on four nodes of eight 80 GB GPUs, trained on the experts that SGLang chose.
# It has not been run on GPUs yet. See ../gsm8k.yaml for the data.
model: Qwen/Qwen3-30B-A3B
output_dir: runs/qwen3_30b_a3b
steps: 200
data:
  train: data/gsm8k/train.jsonl
  eval: data/gsm8k/test.jsonl
  max_prompt_tokens: 512
rewards: [{name: math, workers: 16}]
batch: {prompts: 256, samples: 8}
sampling: {max_tokens: 4096}
algorithm: {router_replay: r3}
train: {backend: megatron, devices: 32, nodes: 4, tensor: 2, pipeline: 2, expert: 8, activation_checkpointing: true}
rollout: {engine: sglang, python: ~/envs/sglang, devices: 32, nodes: 4, tensor: 4, expert: 4, sleep_level: 2}
ray: {address: auto}
